// What a run tells its log and its metrics sink, in Caffe's words.
#pragma once

#include <chrono>

#include "framework/train/run.hpp"

namespace cortado::framework {

class Reporter {
 public:
  explicit Reporter(Run& run);

  // Starts the clock and the average of the loss afresh.
  void begin();
  // After each pass of a step. The loss leaves the device only if a log line will include it.
  void queue_loss_copy(int pass);

  // These need the device to have finished. All ranks call them together.
  void report_step(float rate);
  // Of the one pass that follows the last step.
  void report_last_pass();
  void report_test(int index, const Scores& scores) const;

  std::optional<float> last_loss() const { return last_loss_; }

  Solver::MetricsSink sink;

 private:
  using Clock = std::chrono::steady_clock;

  float smoothed_loss(int passes_of_last) const;
  void tell(const Solver::Metrics& metrics) const;

  Run& run_;
  Buffer recent_losses_;  // a ring with a float for each pass of the last average_loss iterations
  int64_t first_iteration_ = 0;
  int64_t reported_iteration_ = 0;
  Clock::time_point reported_at_;
  std::optional<float> last_loss_;
};

}  // namespace cortado::framework
