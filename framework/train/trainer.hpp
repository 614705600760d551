// One training step: the passes and the update, compiled once and replayed. With iter_size 1 and
// one rank they are a single routine. Nothing in a step waits for the device.
#pragma once

#include <functional>

#include "cortado/optimizer.hpp"
#include "framework/distributed/exchange.hpp"
#include "framework/net/core.hpp"
#include "framework/proto/solver.pb.h"
#include "framework/train/average.hpp"

namespace cortado::framework {

class Trainer {
 public:
  // `cure` ends the error for a loss that is not finite. A step that is only `timed` makes the same
  // checks, but they always pass, and its net needs no loss.
  Trainer(NetCore& net, const proto::SolverParameter& settings, const std::string& cure,
          bool timed = false);

  // Queues step number `step`, and calls `after_pass` with the number of each of its passes.
  void queue_step(int64_t step, float rate, const std::function<void(int)>& after_pass = {});
  // Queues the first pass of that step, with no update.
  void queue_pass_alone(int64_t step);
  // Queues that step's update alone, with the gradients that Net::backward() has left.
  void queue_update(int64_t step, float rate);

  Pass& pass() { return *pass_; }
  // The flat buffers that the rule keeps: one or two.
  const std::vector<std::shared_ptr<Storage>>& histories() const { return histories_; }
  // Null if the solver keeps none.
  WeightAverage* average() { return average_ ? &*average_ : nullptr; }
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
  // With `own_gradients`, they come from pass_, and so may be scaled and exchanged.
  void record_update(Routine& routine, bool own_gradients);
  // `common` is an update with no segments.
  void record_rules(Graph& graph, const Update& common) const;
  Tensor record_loss_scaling(Routine& routine, const Tensor& squared_norm, const Tensor& failed);

  NetCore& net_;
  const proto::SolverParameter settings_;
  const int iter_size_;
  const bool timed_;
  bool transient_gradients_ = false;
  std::shared_ptr<Pass> pass_;
  std::shared_ptr<Routine> lone_update_;  // for queue_update()
  std::shared_ptr<Routine> update_;       // null if it is part of the pass
  std::optional<GradientExchange> exchange_;
  std::optional<WeightAverage> average_;
  std::vector<std::shared_ptr<Storage>> histories_;
  std::shared_ptr<Storage> scaling_;
  Tensor loss_scale_;
  Tensor steady_steps_;
};

}  // namespace cortado::framework
