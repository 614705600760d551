// The training loop: steps, tests, log lines and snapshots, in Caffe's order. With several ranks,
// all must make the same calls; results are means over them, and rank 0 alone writes snapshots.
#pragma once

#include <chrono>
#include <functional>
#include <future>

#include "framework/config/solver_config.hpp"
#include "framework/weights.hpp"

namespace cortado::framework {

class Trainer;
class WholeSet;
struct OutputMeans;
struct SolverState;
struct StepSpan;

class Solver {
 public:
  enum class Action { none, snapshot, stop, snapshot_and_stop };
  // Numbers by name: "loss", "rate" and "iterations_per_second", and each output's values under
  // "train/", "test/", "test1/" and so on.
  using Metrics = std::vector<std::pair<std::string, double>>;
  using MetricsSink = std::function<void(int64_t iteration, const Metrics&)>;

  // Checks and records the nets; compiling and allocating wait until they are needed.
  Solver(SolverConfig config, const RunOptions& options);
  ~Solver();

  Net& net() { return *net_; }
  Net& test_net(int index) { return *test_nets_.at(index); }
  int64_t iteration() const { return iteration_; }

  // Asked after each iteration and each test batch. What any rank asks for, all do.
  void set_action_source(std::function<Action()> source) { action_source_ = std::move(source); }
  // Told of whatever the log shows, when it does.
  void set_metrics_sink(MetricsSink sink) { metrics_sink_ = std::move(sink); }

  // Fine-tuning: loads by layer name, and logs what was loaded, skipped and left fresh.
  LoadReport load_weights(const std::vector<std::string>& paths);
  // Continues from a .solverstate, ours or Caffe's.
  void restore(const std::string& path);

  // Runs to max_iter.
  void solve();
  // Runs this many iterations, or fewer if asked to stop, and waits for them.
  void step(int64_t iterations);
  // Runs and logs one test net. Returns the mean of each output value.
  std::vector<double> test(int index);
  // Writes the weights and then the state, and returns the state's path.
  std::string snapshot();

  // Internal, from here on.

  // With epochs turned into iterations.
  const proto::SolverParameter& settings() const { return settings_; }
  Runtime& runtime() { return *runtime_; }
  // The training net's recording, whose results are the last step's.
  const Pass& pass();
  // What the device did in the last step, if there are several ranks or the run is traced.
  std::vector<StepSpan> timeline() const;

 private:
  using Clock = std::chrono::steady_clock;

  void count_epochs();
  // Throws on all ranks unless they have the same amount of data, iteration and weights.
  void require_equal_ranks();
  void average_statistics();
  void check_snapshots_possible() const;
  // Waits for the device, and throws on all ranks if a check has failed on any.
  void check_status();
  // Queues a copy within the device, and leaves the rest to a thread.
  std::string begin_snapshot();
  // That thread's work. `state` has what the host knew when the copy was queued.
  void write_snapshot(SolverState state, const std::string& path, std::promise<void> logged);
  // Waits for that thread, and throws what it threw.
  void finish_snapshot();
  std::optional<OutputMeans> test_batches(int index);
  void iterate();
  void test_all();
  void poll_action();
  void queue_loss_copy(int pass);
  float smoothed_loss(int passes_of_last);
  void display(float rate);
  WeightFormat format() const;

  SolverConfig config_;
  const proto::SolverParameter& settings_;
  std::shared_ptr<Runtime> runtime_;
  Buffer recent_losses_;  // a ring with a float for each pass of the last average_loss iterations
  std::unique_ptr<Net> net_;
  std::vector<std::unique_ptr<Net>> test_nets_;
  // Each test net has one of these two.
  std::map<int, Pass> test_passes_;
  std::map<int, std::unique_ptr<WholeSet>> whole_sets_;
  std::unique_ptr<Trainer> trainer_;
  std::function<Action()> action_source_;
  MetricsSink metrics_sink_ = [](int64_t, const Metrics&) {};

  int64_t iteration_ = 0;
  int64_t first_iteration_ = 0;  // of this process
  int64_t snapshot_iteration_ = -1;
  int rate_drops_ = 0;
  bool stopping_ = false;
  Clock::time_point displayed_at_;
  int64_t displayed_iteration_ = 0;
  std::optional<float> displayed_loss_;
  Storage snapshot_copy_;
  Stream snapshot_stream_{runtime_->stream().device()};
  // Ready once the writer's lines are in the log, or it has given up. Later lines wait for it.
  std::future<void> snapshot_logged_;
  std::future<void> writing_;  // last, so that its thread ends before the rest goes
};

// Internal. The end of a log line for an output: " (* 1 = 0.5 loss)", or nothing if it has no
// weight.
std::string weighted_suffix(const Output& output, double value);

}  // namespace cortado::framework
