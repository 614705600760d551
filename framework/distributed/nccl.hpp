// Averages across the ranks' GPUs. NCCL is opened when the first of these is made, so the command
// builds and starts without it.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "framework/distributed/watchdog.hpp"
#include "framework/ranks.hpp"

namespace cortado::framework {

class Nccl {
 public:
  // All ranks make one together. `shares_gpu` says that another rank has the same one.
  Nccl(Ranks& ranks, const Device& device, bool shares_gpu, int timeout);
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  // Waits for the queued averages.
  ~Nccl();

  // Queues it. If it then fails or does not end in time, the process exits with a message.
  void average(void* values, DataType type, int64_t count, Stream& stream);

 private:
  struct Library;
  void check(int result) const;
  void monitor(const std::stop_token& stop);

  const Library* library_ = nullptr;
  const Device device_;
  const int rank_;
  void* communicator_ = nullptr;
  Watchdog watchdog_;

  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::deque<Event> unfinished_;  // one after each average
  std::jthread monitor_;
};

// The name of each rank's machine.
std::vector<std::string> host_names(Ranks& ranks);

}  // namespace cortado::framework
