#include "framework/train/average.hpp"

namespace cortado::framework {
namespace {

std::shared_ptr<Storage> storage_like(const Storage& flat) {
  auto storage = std::make_shared<Storage>();
  storage->add(Tensor::like(flat.front()));
  return storage;
}

}  // namespace

WeightAverage::WeightAverage(RunContext& context, const proto::SolverParameter& settings)
    : weights(storage_like(*context.parameters().weights)),
      statistics(storage_like(*context.parameters().statistics)),
      context_(context),
      decay_(settings.ema_decay()),
      warms_up_(settings.ema_warmup()),
      exchange_(context.new_routine()) {
  const ParameterStore& store = context.parameters();
  exchange_->use(weights);
  exchange_->use(statistics);
  exchange_->begin({"average"});
  for (const auto& [live, average] : pairs()) {
    Pointwise swap{{{live->front(), average->front()}, {average->front(), live->front()}}};
    if (average == weights.get() && store.stores_rounded())
      swap.outputs.push_back({store.rounded->front(), average->front()});
    exchange_->graph.add(swap);
  }
}

std::vector<std::pair<Storage*, Storage*>> WeightAverage::pairs() const {
  const ParameterStore& store = context_.parameters();
  std::vector<std::pair<Storage*, Storage*>> all = {{store.weights.get(), weights.get()},
                                                    {store.statistics.get(), statistics.get()}};
  std::erase_if(all, [](const auto& pair) { return pair.first->front().count() == 0; });
  return all;
}

// The first step makes it a copy of the weights, as in timm.
void WeightAverage::record_step(Routine& routine, const Tensor& skip) {
  using formula::select;
  routine.use(weights);
  routine.use(statistics);
  routine.begin({"average"});
  const Tensor &step = context_.counters().step, share = Tensor::packed(DataType::f32, {1});
  const Expression least = warms_up_ ? formula::pow(step + 1, -2.0 / 3) : formula::equal(step, 0);
  routine.graph.add(assign(share, select(skip, 0, formula::max(least, 1 - decay_))));
  for (const auto& [live, average] : pairs()) {
    const Tensor& mean = average->front();
    routine.graph.add(assign(mean, select(share, mean + share * (live->front() - mean), mean)));
  }
}

void WeightAverage::start() {
  context_.prepare();
  for (const auto& [live, average] : pairs())
    context_.stream().copy(average->address(average->front()), live->address(live->front()),
                           live->front().bytes());
  started_ = true;
}

void WeightAverage::exchange() {
  if (started_) context_.run(*exchange_);
}

Tensor WeightAverage::view_of(const Tensor& value) const {
  for (const auto& [live, average] : pairs()) {
    if (live->holds(value)) return ParameterStore::view_in(*average, value);
  }
  return value;
}

}  // namespace cortado::framework
