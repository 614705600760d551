// Recurrent layers of any type and size on the GPU. A step is a matrix product and one kernel for
// all gates, in which a thread has one unit of one sequence.
#include "cuda/lines.cuh"
#include "ops/rnn/engines.hpp"
#include "ops/rnn/stack.hpp"
#include "ops/rnn/unit.cuh"

namespace cortado::rnn {
namespace {

template <class T>
CORTADO_DEVICE void step_forward(const Sweep& s, int step, Unit<T>& unit) {
  if (step >= 0) {
    const Slots layout(s.cell);
    unit.load_slots(s, s.time(step), layout.sums());
    unit.step_forward(s, s.time(step),
                      [&](int i) { return s.offset(layout, i, unit.n, unit.unit); });
    unit.store_step(s, s.time(step));
  }
  unit.scale(s.link(step + 1, unit.n, unit.length));
  if (step + 1 < s.steps) unit.store_entering(s, s.time(step + 1));
}

template <class T>
CORTADO_DEVICE void step_backward(const Sweep& s, int step, Unit<T>& unit) {
  unit.scale(s.link(step + 1, unit.n, unit.length));
  if (step < 0) return;
  unit.load_step(s, s.time(step));
  unit.step_backward(s, s.time(step));
  unit.store_slots(s, s.dgates, s.time(step));
}

template <class T, bool kForward>
__global__ void rnn_gates(Sweep s, int step) {
  wait_for_previous_kernel();
  for_each_index(int64_t{s.batch} * s.units, [&](int64_t n) {
    const auto column = static_cast<int>(split_index(n, s.units));
    Unit<T> unit;
    unit.open(s, static_cast<int>(n), column, step == (kForward ? -1 : s.steps - 1));
    if constexpr (kForward) {
      step_forward(s, step, unit);
    } else {
      step_backward(s, step, unit);
    }
    unit.close(s);
  });
}

template <bool kForward>
void gates(const Sweep& s, int step, Stream& stream) {
  Launch how = covering(int64_t{s.batch} * s.units);
  how.early = true;
  dispatch_floating(s.type,
                    [&]<class T>(T) { launch(rnn_gates<T, kForward>, how, stream, s, step); });
}

}  // namespace

Offer general_forward(const RnnForward& p, const Device& device) {
  return offer_by_steps(p, device, gates<true>);
}

Offer general_backward(const RnnBackward& p, const Device& device) {
  return offer_by_steps(p, device, gates<false>);
}

}  // namespace cortado::rnn
