// Averages across the ranks' GPUs. NCCL is opened at the first connection, so the command starts
// without it.
#pragma once

#include <memory>

#include "framework/ranks.hpp"

namespace cortado::framework {

class GpuRing {
 public:
  // Waits for the queued averages.
  virtual ~GpuRing() = default;
  // Queues it. If it then fails or does not end in time, the process exits with a message.
  virtual void average(void* values, DataType type, int64_t count, Stream& stream) = 0;
};

struct Neighbours {
  bool one_machine = false;  // holds all ranks
  bool share_gpus = false;
};

// All ranks call it together.
std::unique_ptr<GpuRing> connect_gpus(Ranks& ranks, const Device& device, Neighbours neighbours,
                                      int timeout);

}  // namespace cortado::framework
