// The shortest way to offer a memory-bound engine that needs no preparation and no workspace.
#pragma once

#include "plan/engine.hpp"

namespace cortado {

// `efficiency` is the share of the device's bandwidth that `run` reaches.
template <class P>
Offer offer_streaming(const P& problem, const Device& device,
                      void (*run)(const P&, const Arguments&), double efficiency = 1) {
  return offer(streaming_seconds(problem, device, efficiency),
               [problem, run](const Arguments& arguments) { run(problem, arguments); });
}

}  // namespace cortado
