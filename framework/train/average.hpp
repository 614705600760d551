// An exponential moving average of the weights and the running statistics.
#pragma once

#include "framework/net/context.hpp"

namespace cortado::framework {

class WeightAverage {
 public:
  // All nets of the context must have been built.
  WeightAverage(RunContext& context, const proto::SolverParameter& settings);

  // Adds the average's step to a routine, after the update. It is left out unless `skip` is 0.
  void record_step(Routine& routine, const Tensor& skip);

  // Until then the weights stand for their own average.
  bool started() const { return started_; }
  // Queues a copy of the parameters into the average.
  void start();
  void forget() { started_ = false; }
  // Queues an exchange of the parameters and the average, if that has started.
  void exchange();

  // The average of a view of the weights or statistics. Any other view is returned as it is.
  Tensor view_of(const Tensor& value) const;

  // Laid out as those of the ParameterStore.
  const std::shared_ptr<Storage> weights, statistics;

 private:
  // Each of the store's vectors that is not empty, and its average.
  std::vector<std::pair<Storage*, Storage*>> pairs() const;

  RunContext& context_;
  const double decay_;
  const bool warms_up_;
  std::shared_ptr<Routine> exchange_;
  bool started_ = false;
};

}  // namespace cortado::framework
