#include "framework/train/trainer.hpp"

#include <algorithm>
#include <cfloat>

#include "framework/log.hpp"
#include "framework/train/muon.hpp"

namespace cortado::framework {
namespace {

// fp16 gradients are multiplied by a scale that halves when they overflow, and doubles after this
// many steps in which they do not.
constexpr float kSteadySteps = 2000;
constexpr float kFirstScale = 0x1p14F, kLargestScale = 0x1p24F, kSmallestScale = 0x1p-10F;

UpdateRule rule_of(const std::string& type) {
  static const std::map<std::string, UpdateRule> rules = {
      {"SGD", UpdateRule::sgd},           {"Nesterov", UpdateRule::nesterov},
      {"AdaGrad", UpdateRule::adagrad},   {"RMSProp", UpdateRule::rmsprop},
      {"AdaDelta", UpdateRule::adadelta}, {"Adam", UpdateRule::adam},
      {"AdamW", UpdateRule::adamw},       {"LARS", UpdateRule::lars},
      {"LAMB", UpdateRule::lamb}};
  require(rules.contains(type), "there is no solver type \"{}\"", type);
  return rules.at(type);
}

Tensor number(DataType type = DataType::f32) { return Tensor::packed(type, {1}); }

}  // namespace

Trainer::Trainer(NetCore& net, const proto::SolverParameter& settings, const std::string& cure,
                 bool timed)
    : net_(net),
      settings_(settings),
      iter_size_(settings.iter_size()),
      timed_(timed),
      scaling_(std::make_shared<Storage>()) {
  RunContext& context = *net_.context;
  if (context.options().precision == Precision::fp16) {
    loss_scale_ = scaling_->add(number(), {kFirstScale});
    steady_steps_ = scaling_->add(number());
  }
  const auto explain = [passes = iter_size_, cure](int64_t pass, int64_t /*index*/, float value) {
    return fmt::format(
        "the loss is {:g} at iteration {}, so training stopped and no snapshot was written; {}",
        value, pass / passes, cure);
  };
  const auto check_loss = [&](Pass& pass) {
    const Tensor watched = timed_ ? context.counters().rate : pass.loss;
    context.guard(*pass.routine, {.values = watched}, explain);
  };
  const bool exchanges = context.ranks().count() > 1 || context.options().traced;
  const bool needs_all_gradients = exchanges || iter_size_ > 1 || loss_scale_ ||
                                   settings.clip_gradients() >= 0 || settings.snapshot_diff();
  const RunOptions& options = context.options();
  const bool saves_memory =
      options.memory_limit > 0 || (!options.keep_gradients && options.device.is_cuda());
  transient_gradients_ = saves_memory && !needs_all_gradients;
  pass_ = std::make_shared<Pass>(net.record({.backward = true,
                                             .accumulate = iter_size_ > 1,
                                             .loss_scale = loss_scale_,
                                             .transient_gradients = transient_gradients_,
                                             .after_loss = check_loss,
                                             .loss_by_default = timed}));
  pass_->routine->use(scaling_);
  if (exchanges) exchange_.emplace(net, *pass_->routine);
  if (iter_size_ > 1 || exchange_) update_ = context.new_routine();
  if (exchange_) update_->same_on_all_ranks = true;
  if (settings.ema_decay() > 0) average_.emplace(context, settings);
  record_update(update_ ? *update_ : *pass_->routine, /*own_gradients=*/true);
  net.accumulates = iter_size_ > 1;
}

void Trainer::record_update(Routine& routine, bool own_gradients) {
  const proto::SolverParameter& settings = settings_;
  RunContext& context = *net_.context;
  const ParameterStore& store = context.parameters();
  Update update{
      .weights = store.weights->front(),
      .gradients = store.gradients->front(),
      .history = store.history->front(),
      .rate = context.counters().rate,
      .step = context.counters().step,
      .skip = context.failed(),
      .rule = rule_of(settings.type() == "Muon" ? settings.muon().others() : settings.type()),
      .momentum = settings.momentum(),
      .momentum2 = settings.type() == "RMSProp" ? settings.rms_decay() : settings.momentum2(),
      .delta = settings.delta(),
      .decay = settings.weight_decay(),
      .l1 = settings.regularization_type() == "L1",
      .trust = settings.lars_trust()};
  histories_ = {store.history};
  if (update.rule == UpdateRule::adadelta || update.rule == UpdateRule::adam ||
      update.rule == UpdateRule::adamw || update.rule == UpdateRule::lamb) {
    histories_.push_back(store.history2);
    update.history2 = store.history2->front();
  }
  if (store.stores_rounded()) update.rounded = store.rounded->front();
  for (const auto& storage : histories_) routine.use(storage);
  if (&routine != pass_->routine.get()) routine.use(store.gradients);
  routine.use(scaling_);

  if (std::ranges::none_of(net_.distinct_parameters(), &ParameterRecord::learns,
                           &Parameter::record)) {
    if (average_) average_->record_step(routine, update.skip);
    return;
  }

  Graph& graph = routine.graph;
  routine.begin({"update"});
  if (exchange_ && own_gradients) {
    // A check that fails on one rank holds back the update on all.
    routine.use(exchange_->storage());
    update.skip = number(DataType::i32);
    graph.add(assign(update.skip, exchange_->failed_anywhere() > 0));
  }
  const bool clips = settings.clip_gradients() >= 0;
  const bool scaled = loss_scale_ && own_gradients;
  const Expression unscale = scaled ? 1 / loss_scale_ : Expression(1);
  Expression factor = unscale / iter_size_;
  const Tensor squared_norm = number();
  if (clips || scaled) {
    const Expression gradient = update.gradients * unscale;
    graph.add(Reduce{.y = squared_norm, .formula = gradient * gradient});
  }
  if (clips) {
    const Expression norm = formula::sqrt(squared_norm), limit = settings.clip_gradients();
    factor = factor * formula::select(norm > limit, limit / norm, 1);
  }
  if (clips || scaled || iter_size_ > 1) {
    update.gradient_scale = number();
    Pointwise numbers = assign(update.gradient_scale, factor);
    if (scaled) numbers.outputs.push_back({store.gradient_unit->front(), unscale});
    graph.add(numbers);
  }
  const Tensor failed = update.skip;
  if (scaled) {
    routine.use(store.gradient_unit);
    update.skip = record_loss_scaling(routine, squared_norm, failed);
  }
  record_rules(graph, update);
  if (average_) average_->record_step(routine, failed);
}

// One launch for all parameters, unless some are Muon's or stop learning early.
void Trainer::record_rules(Graph& graph, const Update& common) const {
  std::map<int64_t, std::vector<UpdateSegment>> by_steps;
  std::vector<const ParameterRecord*> for_muon;
  for (const Parameter& parameter : net_.distinct_parameters()) {
    const ParameterRecord& record = *parameter.record;
    if (!record.learns()) continue;
    if (record.by_muon) {
      for_muon.push_back(&record);
    } else {
      by_steps[record.learning_steps].push_back({record.value.offset, record.value.count(),
                                                 record.rate_mult.value_or(1),
                                                 record.decay_mult.value_or(1)});
    }
  }
  for (const auto& [steps, segments] : by_steps) {
    Update update = common;
    update.segments = segments;
    if (steps > 0) {
      update.skip = number(DataType::i32);
      graph.add(assign(update.skip, rests(steps, common)));
    }
    graph.add(update);
  }
  record_muon(graph, *net_.context, settings_.muon(), common, for_muon);
}

// Adjusts the scale for the next step, and returns whether to skip this one. After a failure the
// scale stays, so that another rank's NaN is not taken for an overflow.
Tensor Trainer::record_loss_scaling(Routine& routine, const Tensor& squared_norm,
                                    const Tensor& failed) {
  using formula::select;
  RunContext& context = *net_.context;
  const Expression finite = squared_norm <= FLT_MAX;
  const Expression grows = steady_steps_ + 1 >= kSteadySteps;
  const Expression larger = formula::min(2 * loss_scale_, kLargestScale);
  const Expression next = select(finite, select(grows, larger, loss_scale_), loss_scale_ / 2);
  Tensor skip = number(DataType::i32);
  routine.graph.add(Pointwise{{
      {skip, select(finite, failed, 1)},
      {loss_scale_, select(failed, loss_scale_, next)},
      {steady_steps_, select(finite * (1 - grows), steady_steps_ + 1, 0)},
  }});
  context.guard(routine, {.values = loss_scale_, .low = timed_ ? 0 : kSmallestScale},
                [passes = iter_size_](int64_t pass, int64_t /*index*/, float /*value*/) {
                  return fmt::format(
                      "the gradients overflow fp16 at every loss scale by iteration {}; use bf16",
                      pass / passes);
                });
  return skip;
}

void Trainer::queue_step(int64_t step, float rate, const std::function<void(int)>& after_pass) {
  RunContext& context = *net_.context;
  ParameterStore& store = context.parameters();
  context.ranks().together([&] {
    if (average_ && !average_->started()) average_->start();
    for (int i = 0; i < iter_size_; ++i) {
      net_.load(*pass_, {.pass = step * iter_size_ + i, .step = step, .rate = rate});
      if (iter_size_ > 1 && i == 0) store.gradients->clear(context.stream());
      if (exchange_ && i == 0) exchange_->begin_step();
      context.run(*pass_->routine);
      if (after_pass) after_pass(i);
    }
  });
  // Clipping and loss scaling come after this, and so decide alike on every rank.
  if (exchange_) exchange_->queue_averages();
  if (update_) context.run(*update_);
  if (exchange_) exchange_->end_step();
  store.gradient_state = {transient_gradients_ ? GradientState::dropped : GradientState::kept};
  net_.last_run = pass_;
  net_.next_pass = (step + 1) * iter_size_;
}

void Trainer::queue_update(int64_t step, float rate) {
  RunContext& context = *net_.context;
  ParameterStore& store = context.parameters();
  if (!lone_update_) {
    lone_update_ = context.new_routine();
    record_update(*lone_update_, /*own_gradients=*/false);
  }
  context.prepare();
  if (average_ && !average_->started()) average_->start();
  const Tensor& gradients = store.gradients->front();
  context.ranks().average(store.gradients->address(gradients), gradients.type, gradients.count(),
                          context.stream());
  context.set_counters({.pass = step * iter_size_, .step = step, .rate = rate});
  context.run(*lone_update_);
  store.gradient_state = {GradientState::kept};
}

void Trainer::queue_pass_alone(int64_t step) {
  RunContext& context = *net_.context;
  context.ranks().together([&] {
    context.check_status();
    net_.load(*pass_, {.pass = step * iter_size_, .step = step});
  });
  context.hold_updates(true);
  context.run(*pass_->routine);
  context.hold_updates(false);
}

std::vector<StepSpan> Trainer::timeline() const {
  return exchange_ ? exchange_->timeline() : std::vector<StepSpan>();
}

std::vector<const Storage*> Trainer::state() const {
  std::vector<const Storage*> all = {&net_.context->control(), scaling_.get()};
  for (const auto& history : histories_) all.push_back(history.get());
  if (exchange_) all.push_back(exchange_->storage().get());
  if (average_) all.insert(all.end(), {average_->weights.get(), average_->statistics.get()});
  return all;
}

bool Trainer::has_failed(const ReadValues& read) const {
  return read(net_.context->failed()).values[0] > 0 ||
         (exchange_ && read(exchange_->failed_anywhere()).values[0] > 0);
}

std::vector<float> Trainer::loss_scaling(const ReadValues& read) const {
  if (!loss_scale_) return {};
  return {read(loss_scale_).values[0], read(steady_steps_).values[0]};
}

void Trainer::set_loss_scaling(const std::vector<float>& state) {
  if (!loss_scale_ || state.size() != 2) return;
  scaling_->write(net_.context->stream(), loss_scale_, {state[0]});
  scaling_->write(net_.context->stream(), steady_steps_, {state[1]});
}

}  // namespace cortado::framework
