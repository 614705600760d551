// One training step: the passes and the update, compiled once and replayed. With iter_size 1 and
// one rank they are a single program. Nothing in a step waits for the device.
#pragma once

#include <functional>

#include "framework/distributed/exchange.hpp"
#include "framework/net.hpp"
#include "framework/proto/solver.pb.h"

namespace cortado::framework {

class Trainer {
 public:
  Trainer(Net& net, const proto::SolverParameter& settings);

  // Queues step number `step`, and calls `after_pass` with the number of each of its passes.
  void queue_step(int64_t step, float rate, const std::function<void(int)>& after_pass = {});
  // Queues the first pass of that step, with no update.
  void queue_pass_alone(int64_t step);

  Pass& pass() { return pass_; }
  // The flat buffers that the rule keeps: one or two.
  const std::vector<std::shared_ptr<Storage>>& histories() const { return histories_; }
  // See GradientExchange::timeline(). Empty for one rank that is not traced.
  std::vector<StepSpan> timeline() const;

  // All the memory that a snapshot needs, apart from the parameters. The next two read from it.
  std::vector<const Storage*> state() const;
  // Whether a check has failed on any rank.
  bool has_failed(const ReadValues& read) const;
  // The loss scale and the steps since it changed; empty unless the precision is fp16.
  std::vector<float> loss_scaling(const ReadValues& read) const;
  void set_loss_scaling(const std::vector<float>& state);

 private:
  void record_update(Program& program, const proto::SolverParameter& settings);
  Tensor record_loss_scaling(Graph& graph, const Tensor& squared_norm, const Tensor& failed);

  Net& net_;
  int iter_size_;
  Pass pass_;
  std::shared_ptr<Program> update_;  // null if it is part of the pass
  std::optional<GradientExchange> exchange_;
  std::vector<std::shared_ptr<Storage>> histories_;
  std::shared_ptr<Storage> scaling_;
  Tensor loss_scale_;
  Tensor steady_steps_;
};

}  // namespace cortado::framework
