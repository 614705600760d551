// The cost model that the tiled CUDA engines share.
#pragma once

#include <algorithm>
#include <cmath>

#include "plan/engine.hpp"
#include "runtime/cards.hpp"
#include "runtime/occupancy.hpp"

namespace cortado::conv {

// One launch, as blocks that each need a multiprocessor for a while.
struct BlockWork {
  double blocks;
  int resident;            // blocks that a multiprocessor holds at once
  double busy_seconds;     // for which one block occupies the unit that limits it
  double latency_seconds;  // from its start to its end, with the multiprocessor to itself
  double bytes;            // device memory traffic, of the whole launch
};

// The launch is bound by its busiest multiprocessor, by its waves' latency or by memory. They
// overlap imperfectly, so the longest is lengthened where another comes close.
inline double launch_seconds(const BlockWork& work, const Device& device) {
  const double per_processor = std::ceil(work.blocks / device.processors);
  const double busy = per_processor * work.busy_seconds;
  const double waves = std::ceil(per_processor / work.resident) * work.latency_seconds;
  const double memory = work.bytes / device.bytes_per_second;
  return kLaunchSeconds + std::cbrt(std::pow(std::max(busy, waves), 3) + std::pow(memory, 3));
}

// One cycle of a multiprocessor, in which shared memory moves 128 bytes.
inline double cycle_seconds(const Device& device) {
  const int lanes = unlimited(device).architecture <= 80 ? 64 : 128;
  return 2.0 * lanes * device.processors / device.fp32_flops;
}

}  // namespace cortado::conv
