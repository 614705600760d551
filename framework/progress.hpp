// What long work tells its user: a bar on a terminal, and a warning if the net waits on its data.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace cortado::framework {

// Counts `total` steps of `images` each, from `done`. The bar goes when this does.
class Progress {
 public:
  // With the steps of an `epoch`, the bar counts epochs, and the log has a line for each.
  Progress(std::string label, int64_t done, int64_t total, int64_t images, int64_t epoch = 0);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Cheap enough to call after every step.
  void update(int64_t done, std::optional<float> loss = {});
  // Warns, once, if much of the last seconds went on waiting for batches. `waited` is all so far.
  void watch_data(double waited);

 private:
  using Clock = std::chrono::steady_clock;

  // By the whole run so far, tests and snapshots included.
  std::string time_left(int64_t done) const;

  const std::string label_;
  const int64_t first_, total_, images_, epoch_;
  const bool interactive_;
  const Clock::time_point began_ = Clock::now();
  Clock::time_point drawn_at_ = began_;
  int64_t drawn_, last_;
  std::optional<Clock::time_point> watched_at_;
  double waited_ = 0;
  bool warned_ = false;
};

}  // namespace cortado::framework
