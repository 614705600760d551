// One unit of one sequence, as a thread of either CUDA engine steps it. Loading, computing and
// storing are apart, so that a kernel can put its waits between them.
#pragma once

#include "cuda/kernel.cuh"
#include "ops/rnn/sweep.hpp"

namespace cortado::rnn {

template <class T>
struct Unit {
  int n, unit;
  int length;
  State state;             // backward: its gradient
  float slots[kMaxSlots];  // of the current step
  float y;
  // Loaded values stay in their own type until they are used. Converting them at once would make
  // the thread wait for each load.
  T loaded[kMaxSlots], dy, entered;

  // The states come from h_from and c_from if the pass starts here, else from h_to and c_to.
  CORTADO_DEVICE void open(const Sweep& s, int sequence, int column, bool starts) {
    n = sequence;
    unit = column;
    length = s.length(n);
    state.h = starts ? s.h_from.value_or_0(n, unit) : s.h_to.value_or_0(n, unit);
    state.c = starts ? s.c_from.value_or_0(n, unit) : s.c_to.value_or_0(n, unit);
  }
  CORTADO_DEVICE void close(const Sweep& s) const {
    s.h_to.at<float>(0, n, unit) = state.h;
    if (s.c_to) s.c_to.at<float>(0, n, unit) = state.c;
  }
  CORTADO_DEVICE void scale(float link) { state = {state.h * link, state.c * link}; }

  // The first `count` slots; the rest are 0.
  CORTADO_DEVICE void load_slots(const Sweep& s, int t, int count) {
    const T* saved = row_of(s.saved, t);
#pragma unroll
    for (int i = 0; i < kMaxSlots; ++i) loaded[i] = i < count ? saved[i * s.units] : T{};
  }
  CORTADO_DEVICE void store_slots(const Sweep& s, const View& to, int t) const {
    T* row = row_of(to, t);
#pragma unroll
    for (int i = 0; i < kMaxSlots; ++i) {
      if (i < Slots(s.cell).sums()) row[i * s.units] = slots[i];
    }
  }

  // `rest(i)` is what slot i lacks of its sum.
  template <class F>
  CORTADO_DEVICE void step_forward(const Sweep& s, int t, const F& rest) {
#pragma unroll
    for (int i = 0; i < kMaxSlots; ++i) {
      slots[i] = i < Slots(s.cell).sums() ? static_cast<float>(loaded[i]) + rest(i) : 0;
    }
    const State next = advance(s.cell, slots, state);
    y = t < length ? next.h : 0;
    accept(t, next);
  }
  // Stores what step_forward() made.
  CORTADO_DEVICE void store_step(const Sweep& s, int t) const {
    store_slots(s, s.saved, t);
    s.y.at<T>(t, n, unit) = y;
  }
  // Stores the state as the one that enters time t.
  CORTADO_DEVICE void store_entering(const Sweep& s, int t) const {
    const Slots layout(s.cell);
    T* saved = row_of(s.saved, t);
    saved[layout.h() * s.units] = state.h;
    if (layout.has_c) saved[layout.c() * s.units] = state.c;
  }

  // Loads what step_backward() needs.
  CORTADO_DEVICE void load_step(const Sweep& s, int t) {
    const Slots layout(s.cell);
    load_slots(s, t, layout.sums());
    // No cell needs both states, and the one it needs is last.
    entered = row_of(s.saved, t)[(layout.saved() - 1) * s.units];
    dy = s.y.at<T>(t, n, unit);
  }
  CORTADO_DEVICE void step_backward(const Sweep& s, int t) {
#pragma unroll
    for (int i = 0; i < kMaxSlots; ++i) slots[i] = loaded[i];
    accept(t,
           retreat(s.cell, slots, {entered, entered}, {state.h + static_cast<float>(dy), state.c}));
  }

 private:
  // `saved` and `dgates` are packed.
  CORTADO_DEVICE T* row_of(const View& view, int t) const { return &view.at<T>(t, n, 0) + unit; }

  // Past the end of the sequence the state stays, and the slots are 0.
  CORTADO_DEVICE void accept(int t, State next) {
    if (t < length) state = next;
#pragma unroll
    for (float& slot : slots) slot = t < length ? slot : 0;
  }
};

}  // namespace cortado::rnn
