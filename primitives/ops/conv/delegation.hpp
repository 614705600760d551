// For engines that restate their problem as a convolution, and have another engine run that.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "plan/operation.hpp"

namespace cortado::conv {

// The best candidate of each engine that serves matrix products, under that engine's name. Asking
// every engine would come back to the caller: im2col's products are convolutions in their turn.
template <class P>
Offer delegate(const std::vector<Engine<P>>& engines, const P& problem, const Device& device,
               const std::string& why_none) {
  Offer offered = decline(why_none);
  for (const Engine<P>& engine : engines) {
    if (!engine.serves_matmul) continue;
    const std::vector<Candidate> all = engine.offer(problem, device).candidates;
    if (all.empty()) continue;
    offered.candidates.emplace_back(std::ranges::min(all, {}, &Candidate::seconds)).config =
        engine.name;
  }
  return offered;
}

}  // namespace cortado::conv
