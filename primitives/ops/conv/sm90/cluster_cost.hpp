// The cost model of the kernels whose blocks each take one part of one tile, and add their parts up
// in a cluster (cuda/sm90/cluster.cuh).
#pragma once

#include "ops/conv/sm90/cost.hpp"
#include "runtime/occupancy.hpp"

namespace cortado::sm90 {

struct ClusterWork {
  int64_t blocks;
  int cluster;        // the blocks of one
  int resident;       // blocks that a multiprocessor holds at once
  double most_steps;  // of a block
  double mean_steps;
  double busy_cycles;     // for which a step occupies TMA or the tensor cores
  double latency_cycles;  // from one step to the next, if nothing else limits them
  double loaded_rows;     // of 128 bytes, at each step
  double results;         // of a tile
  double memory_seconds;
};

inline double cluster_seconds(const ClusterWork& work, const Device& device) {
  // A cluster lies within one group of multiprocessors, so those that are left over in each group
  // stay idle. An H100 has 120 of its 132 for clusters of 4 or 8.
  const int usable =
      std::max(work.cluster <= 2 ? device.processors : device.processors * 10 / 11, 1);
  const auto each = static_cast<double>(ceil_div(work.blocks, usable));
  const double waves = std::ceil(each / work.resident);
  const double finishing =
      work.results * (fitted("cluster.result_cycles", 0.109) +
                      fitted("cluster.remote_cycles", 0.128) * (1 - 1.0 / work.cluster));
  const auto steps = [&](double blocks) {
    return std::max(work.most_steps, blocks * work.mean_steps);
  };
  const double longest = overlapped(steps(each) * work.busy_cycles + each * finishing,
                                    steps(waves) * work.latency_cycles + waves * finishing +
                                        (waves - 1) * fitted("cluster.wave_cycles", 2020));
  // All multiprocessors load from one L2.
  const double rows =
      work.loaded_rows * work.mean_steps * static_cast<double>(work.blocks) / device.processors;
  const double busy = overlapped(longest + fitted("cluster.average_row_cycles", 0.797) * rows,
                                 fitted("cluster.least_row_cycles", 1.4) * rows);
  // Without room for two launches' blocks, this one cannot start while the one before ends.
  const bool crowded = 2 * work.blocks > int64_t{usable} * work.resident;
  return (work.cluster > 1 ? fitted("cluster.meeting_seconds", 5.17e-07) : 0) +
         fitted("cluster.block_seconds", 5.42e-08) * work.cluster +
         (crowded ? fitted("cluster.crowded_seconds", 3.8e-07) : 0) +
         fitted("cluster.exposed_memory", 0.328) * work.memory_seconds +
         overlapped(busy * cycle_seconds(device), work.memory_seconds);
}

}  // namespace cortado::sm90
