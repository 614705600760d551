// Ends the process if a wait for the other ranks does not end in time. Neither MPI nor NCCL has a
// dependable way to give up on a collective, so this exits without cleaning up.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <thread>

namespace cortado::framework {

class Watchdog {
 public:
  explicit Watchdog(int seconds)
      : seconds_(seconds), thread_([this](const std::stop_token& stop) { watch(stop); }) {}

  // For one thread at a time. `purpose` completes "waited for the others to".
  void guard(const char* purpose, const std::function<void()>& call);
  void set_rank(int rank) { rank_ = rank; }

 private:
  void watch(const std::stop_token& stop);

  const int seconds_;
  std::atomic<int> rank_ = -1;
  std::atomic<int64_t> ticks_ = 0;
  std::atomic<const char*> purpose_ = nullptr;
  std::jthread thread_;
};

}  // namespace cortado::framework
