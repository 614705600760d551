// The arithmetic of one unit at one step, which all engines share.
#pragma once

#include <cmath>

#include "cortado/rnn.hpp"
#include "runtime/numeric.hpp"

namespace cortado::rnn {

constexpr int kMaxGates = 4;
constexpr int kMaxSlots = 6;

// How a cell lays a step out in `saved` and `dgates`, in slots of H values.
struct Slots {
  int gates;      // G
  int recurrent;  // where b starts: on top of a, but after it in a GRU
  bool has_c;

  CORTADO_HOST_DEVICE constexpr explicit Slots(Cell cell)
      : gates(cell == Cell::gru                          ? 3
              : cell == Cell::tanh || cell == Cell::relu ? 1
                                                         : 4),
        recurrent(cell == Cell::gru ? 3 : 0),
        has_c(gates == 4) {}

  // The slots that hold a and b. The entering states follow them in `saved`.
  CORTADO_HOST_DEVICE constexpr int sums() const { return recurrent + gates; }
  CORTADO_HOST_DEVICE constexpr int h() const { return sums(); }
  CORTADO_HOST_DEVICE constexpr int c() const { return sums() + 1; }
  CORTADO_HOST_DEVICE constexpr int saved() const { return sums() + (has_c ? 2 : 1); }
};

// A unit's states, or their gradients.
struct State {
  float h = 0;
  float c = 0;
};

CORTADO_HOST_DEVICE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-x));
#else
  return 1 / (1 + expf(-x));
#endif
}

// Takes a step. The slots come as sums, and leave as `saved` holds them.
CORTADO_HOST_DEVICE State advance(Cell cell, float (&slots)[kMaxSlots], State state) {
  if (cell == Cell::tanh) return {slots[0] = tanhf(slots[0])};
  if (cell == Cell::relu) return {slots[0] = activate(Activation::relu, slots[0])};
  if (cell == Cell::gru) {
    const float r = slots[0] = sigmoid(slots[0] + slots[3]);
    const float z = slots[1] = sigmoid(slots[1] + slots[4]);
    const float n = slots[2] = tanhf(slots[2] + r * slots[5]);
    return {n + z * (state.h - n)};
  }
  const bool swapped = cell == Cell::caffe_lstm;
  const float i = slots[0] = sigmoid(slots[0]);
  const float f = slots[1] = sigmoid(slots[1]);
  const float g = tanhf(swapped ? slots[3] : slots[2]);
  const float o = sigmoid(swapped ? slots[2] : slots[3]);
  slots[2] = swapped ? o : g;
  slots[3] = swapped ? g : o;
  const float c = f * state.c + i * g;
  return {o * tanhf(c), c};
}

// Takes a step back. The slots come as `saved` holds them, and leave as the sums' gradients.
// Returns the gradient of the entering state, but for the part that comes through u.
CORTADO_HOST_DEVICE State retreat(Cell cell, float (&slots)[kMaxSlots], State entered,
                                  State gradient) {
  const float dh = gradient.h;
  if (cell == Cell::tanh || cell == Cell::relu) {
    const float h = slots[0];
    slots[0] = cell == Cell::tanh ? dh * (1 - h * h) : h <= 0 ? 0 : dh;
    return {};
  }
  if (cell == Cell::gru) {
    const float r = slots[0], z = slots[1], n = slots[2];
    const float dn = slots[2] = dh * (1 - z) * (1 - n * n);
    slots[0] = slots[3] = dn * slots[5] * r * (1 - r);
    slots[1] = slots[4] = dh * (entered.h - n) * z * (1 - z);
    slots[5] = dn * r;
    return {dh * z};
  }
  const bool swapped = cell == Cell::caffe_lstm;
  const float i = slots[0], f = slots[1];
  const float g = swapped ? slots[3] : slots[2], o = swapped ? slots[2] : slots[3];
  const float squashed = tanhf(f * entered.c + i * g);
  const float dc = gradient.c + dh * o * (1 - squashed * squashed);
  const float dg = dc * i * (1 - g * g), d_o = dh * squashed * o * (1 - o);
  slots[0] = dc * g * i * (1 - i);
  slots[1] = dc * entered.c * f * (1 - f);
  slots[2] = swapped ? d_o : dg;
  slots[3] = swapped ? dg : d_o;
  return {0, dc * f};
}

}  // namespace cortado::rnn
