// A solver's nets and its step, built from its config, and how far they have come.
#pragma once

#include <deque>

#include "framework/infer/evaluation.hpp"
#include "framework/infer/tally.hpp"
#include "framework/train/best.hpp"
#include "framework/train/trainer.hpp"

namespace cortado::framework {

// Settles the options, and has several ranks agree on them and connect.
RunOptions settle_training(const SolverConfig& config, RunOptions options);

class Run {
 public:
  // Checks and records the nets, and calls no collective. Nothing in `options` is unset.
  Run(SolverConfig solver, const RunOptions& options);

  Ranks& ranks() const { return context->ranks(); }
  // The training net, then the test nets.
  std::vector<Net*> nets();
  // Compiles and allocates, or throws with the largest batch that would fit.
  void prepare();
  // Throws on all ranks unless they have the same amount of data, iteration and weights.
  void require_equal_ranks();
  void average_statistics();
  // As Evaluation::score(), with any measures after the outputs.
  std::optional<Scores> score(int test, const WholeSet::Visit& visit, int64_t earlier_tests);

  SolverConfig config;
  const proto::SolverParameter& settings = config.settings;
  const std::shared_ptr<RunContext> context;
  Net net;
  std::deque<Net> test_nets;
  std::deque<Evaluation> tests;
  // By test: an empty one, if the task's measures are wanted beside the net's outputs.
  std::vector<std::optional<Tally>> tallies;
  std::optional<Trainer> trainer;
  std::optional<BestTest> best;
  int64_t epoch_iterations = 0;  // 0 unless the solver's length is in epochs

  int64_t iteration = 0;
  int rate_drops = 0;

 private:
  void count_epochs();
  void add_test(proto::NetParameter test, int batches);

  bool prepared_ = false;
};

}  // namespace cortado::framework
