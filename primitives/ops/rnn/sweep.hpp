// A sweep is one layer going through time in one direction. It is plain data, which a kernel can
// take by value.
#pragma once

#include "ops/rnn/cell.hpp"
#include "plan/engine.hpp"

namespace cortado::rnn {

// Values by time, row and column, which may be absent. A stride is 0 where they do not vary.
struct View {
  void* data = nullptr;
  int64_t time_step = 0, row_step = 0, column_step = 0;

  CORTADO_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  template <class T>
  CORTADO_HOST_DEVICE T& at(int64_t time, int64_t row, int64_t column) const {
    return static_cast<T*>(data)[time * time_step + row * row_step + column * column_step];
  }
  CORTADO_HOST_DEVICE float value_or_0(int64_t row, int64_t column) const {
    return data != nullptr ? at<float>(0, row, column) : 0;
  }
};

// Rows are sequences, except in u. Steps count in the forward pass's order, whichever way time
// runs.
struct Sweep {
  Cell cell = Cell::lstm;
  DataType type = DataType::none;
  int steps = 0, batch = 0, units = 0;
  int direction = 0;
  bool integer_lengths = false;
  View lengths, cont, u, saved;
  View y;               // or dy
  View h_from, c_from;  // h0 and c0, or dhn and dcn
  View h_to, c_to;      // hn and cn, or dh0 and dc0
  View bias, u_bias, addend;
  View dgates;

  Sweep() = default;
  Sweep(const RnnForward& p, const Arguments& arguments, int layer, int direction);
  Sweep(const RnnBackward& p, const Arguments& arguments, int layer, int direction);

  CORTADO_HOST_DEVICE int time(int step) const { return direction == 0 ? step : steps - 1 - step; }

  // The times below this are inside the sequence.
  CORTADO_HOST_DEVICE int length(int n) const {
    if (!lengths) return steps;
    if (integer_lengths) {
      const int32_t given = lengths.at<int32_t>(0, n, 0);
      return given < steps ? given : steps;
    }
    const float given = lengths.at<float>(0, n, 0);
    return given >= static_cast<float>(steps) ? steps
           : given > 0                        ? static_cast<int>(ceilf(given))
                                              : 0;
  }

  // What multiplies the states that enter a step. It is 1 after the last.
  CORTADO_HOST_DEVICE float link(int step, int n, int length) const {
    if (!cont || step >= steps) return 1;
    const int later = time(step) + direction;
    return later < length ? cont.at<float>(later, n, 0) : 1;
  }

  // What the biases and the addend add to a slot of one unit.
  CORTADO_HOST_DEVICE float offset(Slots slots, int slot, int n, int unit) const {
    const int column = slot * units + unit;
    float sum = slot < slots.gates ? bias.value_or_0(0, column) + addend.value_or_0(n, column) : 0;
    if (slot >= slots.recurrent) sum += u_bias.value_or_0(0, column - slots.recurrent * units);
    return sum;
  }

 private:
  Sweep(const Rnn& p, const Arguments& arguments, int layer, int direction);
};

}  // namespace cortado::rnn
