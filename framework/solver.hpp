// The training loop: steps, tests, log lines and snapshots, in Caffe's order. With several ranks,
// all must make the same calls; results are means over them, and rank 0 alone writes snapshots.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "framework/config/solver_config.hpp"
#include "framework/weights.hpp"

namespace cortado::framework {

// Where a run begins.
struct Start {
  std::vector<std::string> weights;  // to fine-tune, in place of the solver's own `weights`
  std::string snapshot;              // a .solverstate to continue from
  // Continues from the newest whole snapshot with the solver's prefix, if there is one.
  bool resume = false;
};

// Something that the device did in a step, in seconds from the step's start.
struct StepSpan {
  std::string name;
  double start = 0, end = 0;
  size_t bytes = 0;  // of a collective; 0 for the rest
};

class Solver {
 public:
  enum class Action { none, snapshot, stop, snapshot_and_stop };
  // Numbers by name: "loss", "rate" and "iterations_per_second", and each output's values under
  // "train/", "test/", "test1/" and so on.
  using Metrics = std::vector<std::pair<std::string, double>>;
  using MetricsSink = std::function<void(int64_t iteration, const Metrics&)>;

  // Settles what `options` leaves unset, checks the nets, and goes to the start.
  explicit Solver(SolverConfig config, const RunOptions& options = {}, const Start& start = {});
  ~Solver();

  Net& net();
  Net& test_net(int index);
  int test_nets() const;
  int64_t iteration() const;
  // With epochs turned into iterations.
  const proto::SolverParameter& settings() const;
  // The best test so far, by the solver's best_by. Its weights are in settings().best_weights().
  struct Best {
    double value = 0;
    int64_t iteration = 0;
  };
  std::optional<Best> best() const;

  // Asked after each iteration and each test batch. What any rank asks for, all do.
  void set_action_source(std::function<Action()> source);
  // Told of whatever the log shows, when it does.
  void set_metrics_sink(MetricsSink sink);

  // Fine-tuning: loads by layer name, and logs what was loaded, skipped and left fresh.
  LoadReport load_weights(const std::vector<std::string>& paths);
  // Continues from a .solverstate, ours or Caffe's.
  void restore(const std::string& path);

  // Does what solve() does before its first step: allocates, and takes the snapshot prefix.
  void prepare();
  // Runs to max_iter, or until its patience ends.
  void solve();
  // Runs this many iterations, or fewer if asked to stop, and waits for them.
  void step(int64_t iterations);
  // One iteration with the gradients that net().backward() has left, `iter_size` times over.
  void apply_update();
  // Runs and logs one test net. Returns the mean of each output value.
  std::vector<double> test(int index);
  // Writes the weights and then the state, and returns the state's path.
  std::string snapshot();

  // What the device did in the last step, if there are several ranks or the run is traced.
  std::vector<StepSpan> timeline() const;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace cortado::framework
