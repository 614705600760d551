#include "framework/net/runner.hpp"

#include <algorithm>

#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

// Gives a net other inputs for as long as it lives.
class BorrowedInputs {
 public:
  BorrowedInputs(NetCore& net, Inputs inputs, Inputs given_data)
      : net_(net),
        inputs_(std::exchange(net.inputs, std::move(inputs))),
        given_data_(std::exchange(net.given_data, std::move(given_data))) {}
  BorrowedInputs(const BorrowedInputs&) = delete;
  BorrowedInputs& operator=(const BorrowedInputs&) = delete;
  ~BorrowedInputs() {
    net_.inputs = std::move(inputs_);
    net_.given_data = std::move(given_data_);
  }

 private:
  NetCore& net_;
  Inputs inputs_, given_data_;
};

}  // namespace

Net::Runner::Runner(NetCore& net)
    : net_(net),
      context_(*net.context),
      expects_backward_(net.config.state().phase() == proto::TRAIN || net.config.force_backward()) {
}

void Net::Runner::keep(const std::string& blob) {
  if (kept_.insert(blob).second) passes_.clear();
}

Pass Net::Runner::record(const Key& key) {
  PassOptions options{.frozen = key.kind == Kind::forward, .blobs = kept_, .given_data = true};
  if (key.kind == Kind::forward) return net_.record(options);
  options.backward = options.all_gradients = true;
  options.halves = key.kind == Kind::halves;
  options.accumulate = net_.accumulates;
  options.seeds = key.seeds;
  // With no loss, a gradient can only come from the caller, and most likely at the outputs.
  if (const Pass plain = net_.record({.given_data = true}); options.halves && !plain.has_loss) {
    for (const Output& output : plain.outputs) options.seeds.insert(output.name);
  }
  try {
    return net_.record(options);
  } catch (const Error&) {
    options.all_gradients = false;  // some layer has no gradient to give a kept blob
    return net_.record(options);
  }
}

std::shared_ptr<Pass> Net::Runner::pass_for(Kind kind) {
  constexpr size_t kCachedPasses = 16;
  Key key{kind, kind == Kind::halves ? seeds_ : std::set<std::string>()};
  for (const Inputs* inputs : {&net_.inputs, &net_.given_data}) {
    for (const auto& [name, input] : *inputs) key.inputs[name] = input->sizes;
  }
  const auto found = std::ranges::find(passes_, key, &decltype(passes_)::value_type::first);
  if (found != passes_.end()) {
    std::rotate(found, found + 1, passes_.end());
  } else {
    passes_.emplace_back(key, std::make_shared<Pass>(record(key)));
    if (passes_.size() > kCachedPasses) passes_.pop_front();
  }
  return passes_.back().second;
}

void Net::Runner::run(const std::shared_ptr<Pass>& pass, int64_t number, std::optional<int> part) {
  net_.load(*pass, {.pass = number});
  context_.run(*pass->routine, part);
  net_.last_run = pass;
  differentiated_.reset();
  context_.check_status();
}

std::map<std::shared_ptr<Storage>, Array> Net::Runner::read_states() const {
  std::map<std::shared_ptr<Storage>, Array> states;
  for (const auto& [name, storage] : net_.states()) {
    storage->allocate(context_.stream());
    states[storage] = storage->read(context_.stream(), storage->front());
  }
  return states;
}

void Net::Runner::write_states(const std::map<std::shared_ptr<Storage>, Array>& states) const {
  for (const auto& [storage, array] : states)
    storage->write(context_.stream(), storage->front(), array.values);
}

float Net::Runner::forward() {
  std::shared_ptr<Pass> pass;
  try {
    if (expects_backward_) pass = pass_for(Kind::halves);
  } catch (const Error&) {
    expects_backward_ = false;  // backward() will say why
  }
  if (!pass) pass = pass_for(Kind::forward);
  forward_.reset();
  LastForward last{net_.next_pass++, net_.inputs, net_.given_data, read_states(), pass};
  run(pass, last.number, Pass::kForwardHalf);
  last.activity = context_.activity();
  forward_ = std::move(last);
  return pass->loss_value(context_.stream());
}

float Net::Runner::forward_backward() {
  const std::shared_ptr<Pass> pass = pass_for(Kind::whole);
  forward_.reset();
  context_.prepare();
  begin_gradients();
  run(pass, net_.next_pass++, std::nullopt);
  end_gradients(/*seeded=*/false);
  return pass->loss_value(context_.stream());
}

// It starts from the states that the pass started from, and leaves states and statistics as it
// finds them.
void Net::Runner::repeat_forward(const std::shared_ptr<Pass>& pass) {
  context_.prepare();
  auto now = read_states();
  const std::shared_ptr<Storage>& statistics = context_.parameters().statistics;
  if (statistics->front().count() > 0)
    now[statistics] = statistics->read(context_.stream(), statistics->front());
  write_states(forward_->states);
  run(pass, forward_->number, Pass::kForwardHalf);
  write_states(now);
}

void Net::Runner::backward(const std::map<std::string, Array>& seeds) {
  require(forward_.has_value(), "backward() needs a forward pass; call forward() first");
  const BorrowedInputs as_they_were(net_, forward_->inputs, forward_->given_data);
  const std::map<std::string, Dims>& sizes = forward_->pass->sizes;
  for (const auto& [name, seed] : seeds) {
    require(sizes.contains(name), "the net has no blob \"{}\". {}", name,
            suggest(name, keys_of(sizes)));
    require(seed.sizes == sizes.at(name), "\"{}\" is {}, but its gradient is {}", name,
            to_string(sizes.at(name)), to_string(seed.sizes));
    if (!forward_->pass->seeds.contains(name)) seeds_.insert(name);
  }
  const std::shared_ptr<Pass> pass = pass_for(Kind::halves);
  expects_backward_ = true;
  if (pass != forward_->pass || context_.activity() != forward_->activity) repeat_forward(pass);

  Stream& stream = context_.stream();
  for (const auto& [name, seed] : pass->seeds) {
    if (seeds.contains(name)) {
      pass->results->write(stream, seed, seeds.at(name).values);
    } else {
      stream.fill(pass->results->address(seed), 0, seed.bytes());
    }
  }
  begin_gradients();
  context_.run(*pass->routine, Pass::kBackwardHalf);
  net_.last_run = pass;
  context_.check_status();
  end_gradients(!seeds.empty());
}

void Net::Runner::begin_gradients() {
  ParameterStore& store = context_.parameters();
  if (store.gradient_unit->allocated())
    store.gradient_unit->write(context_.stream(), store.gradient_unit->front(), {1});
  if (net_.accumulates && store.gradient_state.waiting == 0)
    store.gradients->clear(context_.stream());
}

void Net::Runner::end_gradients(bool seeded) {
  GradientState& state = context_.parameters().gradient_state;
  state = {GradientState::kept, state.waiting + 1, state.seeded || seeded};
  differentiated_ = net_.last_run;
}

}  // namespace cortado::framework
