// Recurrent layers on the CPU. Between two products by u, each thread takes strips of a sequence's
// units, converts them to floats, and runs the cell over them in a vector loop.
#include <algorithm>

#include "ops/common/cpu_math.hpp"
#include "ops/rnn/engines.hpp"
#include "ops/rnn/stack.hpp"
#include "runtime/parallel.hpp"

namespace cortado::rnn {
namespace {

constexpr int kStripUnits = 256;
constexpr int64_t kUnitsPerThread = 1024;  // fewer are not worth waking a thread for

// Some units of one sequence at one step.
struct Strip {
  const Sweep& s;
  int n, first, count;
  float slots[kMaxSlots][kStripUnits];
  float h[kStripUnits], c[kStripUnits];  // the states, or their gradients
  float entered_h[kStripUnits], entered_c[kStripUnits];

  Strip(const Sweep& sweep, int n, int first)
      : s(sweep), n(n), first(first), count(std::min(kStripUnits, s.units - first)) {}

  // An absent view gives zeros, and takes nothing.
  void read(const View& view, DataType type, int t, int slot, float* to) const {
    if (view) return to_floats(type, address(view, type, t, slot), view.column_step, to, count);
    std::fill_n(to, count, 0.0F);
  }
  void write(const View& view, DataType type, int t, int slot, const float* from) const {
    if (view) from_floats(type, from, address(view, type, t, slot), view.column_step, count);
  }
  void add(const View& view, DataType type, int t, int slot, float* to) const {
    if (!view) return;
    float terms[kStripUnits];
    read(view, type, t, slot, terms);
    for (int j = 0; j < count; ++j) to[j] += terms[j];
  }

  void load_states(bool starts) {
    read(starts ? s.h_from : s.h_to, DataType::f32, 0, 0, h);
    read(starts ? s.c_from : s.c_to, DataType::f32, 0, 0, c);
  }
  void scale_states(float factor) {
    for (int j = 0; j < count; ++j) h[j] *= factor, c[j] *= factor;
  }
  void store_states() const {
    write(s.h_to, DataType::f32, 0, 0, h);
    write(s.c_to, DataType::f32, 0, 0, c);
  }

 private:
  void* address(const View& view, DataType type, int t, int slot) const {
    const int64_t column = int64_t{slot} * s.units + first;
    return static_cast<std::byte*>(view.data) +
           (t * view.time_step + n * view.row_step + column * view.column_step) * size_of(type);
  }
};

template <Cell kCell, bool kForward>
CORTADO_VECTORIZED void run_cells(Strip& strip) {
  constexpr int kSums = Slots(kCell).sums();
  const int count = strip.count;
  for (int j = 0; j < count; ++j) {
    float slots[kMaxSlots] = {};
    for (int i = 0; i < kSums; ++i) slots[i] = strip.slots[i][j];
    const State state = {strip.h[j], strip.c[j]};
    const State next = kForward
                           ? advance(kCell, slots, state)
                           : retreat(kCell, slots, {strip.entered_h[j], strip.entered_c[j]}, state);
    for (int i = 0; i < kSums; ++i) strip.slots[i][j] = slots[i];
    strip.h[j] = next.h;
    strip.c[j] = next.c;
  }
}

template <bool kForward>
void run_cells_of_any_kind(Strip& strip) {
  switch (strip.s.cell) {
    case Cell::tanh: return run_cells<Cell::tanh, kForward>(strip);
    case Cell::relu: return run_cells<Cell::relu, kForward>(strip);
    case Cell::lstm: return run_cells<Cell::lstm, kForward>(strip);
    case Cell::caffe_lstm: return run_cells<Cell::caffe_lstm, kForward>(strip);
    case Cell::gru: return run_cells<Cell::gru, kForward>(strip);
  }
}

constexpr float kZeros[kStripUnits] = {};

void step_forward(Strip& strip, int step) {
  const Sweep& s = strip.s;
  const Slots slots(s.cell);
  const int length = s.length(strip.n);
  strip.load_states(step < 0);
  if (step >= 0) {
    const int t = s.time(step);
    const bool inside = t < length;
    for (int i = 0; i < slots.sums(); ++i) strip.read(s.saved, s.type, t, i, strip.slots[i]);
    for (int i = 0; i < slots.gates; ++i) {
      strip.add(s.bias, DataType::f32, 0, i, strip.slots[i]);
      strip.add(s.addend, DataType::f32, 0, i, strip.slots[i]);
      strip.add(s.u_bias, DataType::f32, 0, i, strip.slots[slots.recurrent + i]);
    }
    if (inside) run_cells_of_any_kind<true>(strip);
    for (int i = 0; i < slots.sums(); ++i) {
      strip.write(s.saved, s.type, t, i, inside ? strip.slots[i] : kZeros);
    }
    strip.write(s.y, s.type, t, 0, inside ? strip.h : kZeros);
  }
  if (step + 1 < s.steps) {
    strip.scale_states(s.link(step + 1, strip.n, length));
    strip.write(s.saved, s.type, s.time(step + 1), slots.h(), strip.h);
    if (slots.has_c) strip.write(s.saved, s.type, s.time(step + 1), slots.c(), strip.c);
  }
  strip.store_states();
}

void step_backward(Strip& strip, int step) {
  const Sweep& s = strip.s;
  const Slots slots(s.cell);
  const int length = s.length(strip.n);
  strip.load_states(step == s.steps - 1);
  strip.scale_states(s.link(step + 1, strip.n, length));
  if (step >= 0) {
    const int t = s.time(step);
    const bool inside = t < length;
    if (inside) {
      for (int i = 0; i < slots.sums(); ++i) strip.read(s.saved, s.type, t, i, strip.slots[i]);
      strip.read(s.saved, s.type, t, slots.h(), strip.entered_h);
      strip.read(slots.has_c ? s.saved : View{}, s.type, t, slots.c(), strip.entered_c);
      strip.add(s.y, s.type, t, 0, strip.h);
      run_cells_of_any_kind<false>(strip);
    }
    for (int i = 0; i < slots.sums(); ++i) {
      strip.write(s.dgates, s.type, t, i, inside ? strip.slots[i] : kZeros);
    }
  }
  strip.store_states();
}

template <void (*kStep)(Strip&, int)>
void gates(const Sweep& s, int step, Stream& /*stream*/) {
  parallel_for(s.batch, ceil_div(kUnitsPerThread, s.units), [&](int64_t first, int64_t end) {
    for (auto n = static_cast<int>(first); n < end; ++n) {
      for (int unit = 0; unit < s.units; unit += kStripUnits) {
        Strip strip(s, n, unit);
        kStep(strip, step);
      }
    }
  });
}

}  // namespace

Offer cpu_forward(const RnnForward& p, const Device& device) {
  return offer_by_steps(p, device, gates<step_forward>);
}

Offer cpu_backward(const RnnBackward& p, const Device& device) {
  return offer_by_steps(p, device, gates<step_backward>);
}

}  // namespace cortado::rnn
