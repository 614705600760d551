#include "framework/solver.hpp"

#include <climits>

#include "data/feed/feed.hpp"
#include "data/files.hpp"
#include "data/formats/hdf5.hpp"
#include "data/random.hpp"
#include "framework/train/learning_rate.hpp"
#include "framework/log.hpp"
#include "framework/progress.hpp"
#include "framework/checkpoint/solver_state.hpp"
#include "framework/spelling.hpp"
#include "framework/train/trainer.hpp"
#include "framework/train/untyped_fillers.hpp"
#include "framework/infer/whole_set.hpp"

namespace cortado::framework {
namespace {

// Iterations between looks at the device's status.
constexpr int kPollInterval = 16;

bool is_due(int64_t iteration, int interval) { return interval > 0 && iteration % interval == 0; }

// Returns the values by name, each behind `prefix`.
Solver::Metrics log_outputs(const char* net, const std::string& prefix, const Pass& pass,
                            const std::vector<double>& values) {
  Solver::Metrics metrics;
  for (const Output& output : pass.outputs) {
    const int64_t count = pass.blobs.at(output.name).count();
    for (int64_t i = 0; i < count; ++i) {
      const size_t number = metrics.size();
      metrics.emplace_back(prefix + output.name + (count > 1 ? fmt::format("[{}]", i) : ""),
                           values[number]);
      log_info(fmt::format("    {} net output #{}: {} = {:g}{}", net, number, output.name,
                           values[number], weighted_suffix(output, values[number])));
    }
  }
  return metrics;
}

}  // namespace

std::string weighted_suffix(const Output& output, double value) {
  if (output.loss_weight == 0) return "";
  return fmt::format(" (* {:g} = {:g} loss)", output.loss_weight, output.loss_weight * value);
}

Solver::Solver(SolverConfig config, const RunOptions& options)
    : config_(std::move(config)),
      settings_(config_.settings),
      runtime_(std::make_shared<Runtime>(options)),
      recent_losses_(
          Buffer::pinned(runtime_->stream().device(),
                         sizeof(float) * settings_.average_loss() * settings_.iter_size())),
      net_(std::make_unique<Net>(config_.train_net, runtime_)) {
  count_epochs();
  const std::vector<std::string> classes = net_->class_names();
  if (!classes.empty()) log_info(fmt::format("{} classes: {}", classes.size(), join(classes, 10)));
  for (int i = 0; i < std::ssize(config_.test_nets); ++i) {
    // One map from folders to labels, even if the test data lacks a class.
    proto::NetParameter& test = config_.test_nets[i];
    if (test.class_name().empty()) test.mutable_class_name()->Add(classes.begin(), classes.end());
    Net& net = *test_nets_.emplace_back(std::make_unique<Net>(test, runtime_));
    if (settings_.test_iter(i) == 0) {
      whole_sets_[i] = std::make_unique<WholeSet>(net);
      continue;
    }
    test_passes_[i] = net.record({});
    const int64_t size = net.feed() ? net.feed()->epoch_size() : 0;
    if (size > 0 && settings_.test_iter(i) * net.feed()->batch_size() % size != 0) {
      log_warning(fmt::format(
          "{}: a test reads {} samples, but there are {}; test_iter: 0 would score each once",
          config_.origin("test_iter"), settings_.test_iter(i) * net.feed()->batch_size(), size));
    }
  }
  trainer_ = std::make_unique<Trainer>(*net_, settings_);
  const bool saves = settings_.snapshot() > 0 || settings_.snapshot_after_train();
  if (saves && runtime_->ranks().rank() == 0) check_snapshots_possible();
}

void Solver::require_equal_ranks() {
  Ranks& ranks = runtime_->ranks();
  if (ranks.count() == 1) return;
  const auto samples = [](const Net& net) { return net.feed() ? net.feed()->epoch_size() : 0; };
  std::string text = fmt::format("{} training samples\n", samples(*net_));
  for (const auto& net : test_nets_) text += fmt::format("{} test samples\n", samples(*net));
  const Storage& flat = *runtime_->parameters().weights;
  const std::vector<float> weights = flat.read(runtime_->stream(), flat.front()).values;
  const std::string_view bytes(reinterpret_cast<const char*>(weights.data()),
                               weights.size() * sizeof(float));
  text += fmt::format("iteration {}\nweights with the hash {:x}", iteration_, data::mix(0, bytes));
  ranks.require_same(text, "give every rank the same files, kind of CPU and number of threads");
}

// The sums are in double precision, so that statistics that are already equal keep their bits.
void Solver::average_statistics() {
  Storage& flat = *runtime_->parameters().statistics;
  if (runtime_->ranks().count() == 1 || flat.front().count() == 0) return;
  runtime_->prepare();
  const std::vector<float> own = flat.read(runtime_->stream(), flat.front()).values;
  const std::vector<double> means = runtime_->ranks().mean({own.begin(), own.end()});
  flat.write(runtime_->stream(), flat.front(), {means.begin(), means.end()});
}

Solver::~Solver() = default;

const Pass& Solver::pass() { return trainer_->pass(); }

std::vector<StepSpan> Solver::timeline() const { return trainer_->timeline(); }

// Rewrites the settings that count epochs as those that count iterations.
void Solver::count_epochs() {
  proto::SolverParameter& s = config_.settings;
  const auto iterations = [&](const char* field, int64_t epochs) {
    const data::Feed* feed = net_->feed();
    require(feed != nullptr && feed->epoch_size() > 0,
            "{}: {} needs a net that reads a data set; count iterations instead",
            config_.origin(field), field);
    const int64_t samples = feed->batch_size() * s.iter_size() * runtime_->ranks().count();
    const int64_t per_epoch = (feed->epoch_size() + samples - 1) / samples;
    require(epochs <= INT_MAX / per_epoch, "{}: {} epochs of {} iterations pass the limit of {}",
            config_.origin(field), epochs, per_epoch, INT_MAX);
    return static_cast<int>(epochs * per_epoch);
  };
  if (s.epochs() > 0) {
    s.set_max_iter(iterations("epochs", s.epochs()));
    log_info(fmt::format("{} epochs of {} samples are {} iterations", s.epochs(),
                         net_->feed()->epoch_size(), s.max_iter()));
  }
  if (s.warmup_epochs() > 0) s.set_warmup_iter(iterations("warmup_epochs", s.warmup_epochs()));
  if (s.test_epochs() > 0) s.set_test_interval(iterations("test_epochs", s.test_epochs()));
  if (s.snapshot_epochs() > 0) s.set_snapshot(iterations("snapshot_epochs", s.snapshot_epochs()));
  if (s.step_epochs().empty()) return;
  s.clear_stepvalue();
  for (const uint32_t epochs : s.step_epochs()) s.add_stepvalue(iterations("step_epochs", epochs));
  s.set_stepsize(s.stepvalue(0));
}

WeightFormat Solver::format() const {
  return settings_.snapshot_format() == proto::SolverParameter::HDF5 ? WeightFormat::hdf5
                                                                     : WeightFormat::binary;
}

void Solver::check_snapshots_possible() const {
  try {
    data::require_writable(settings_.snapshot_prefix() + "_iter");
  } catch (const Error& error) {
    fail("{}: {}. Make the folder, or change snapshot_prefix", config_.origin("snapshot_prefix"),
         error.what());
  }
  if (format() == WeightFormat::hdf5) {
    within(config_.origin("snapshot_format"), data::require_hdf5);
    return;
  }
  size_t weights = 0, history = 0;
  for (const Net::LayerState& layer : net_->layers()) {
    for (const Parameter& parameter : layer.parameters) weights += parameter.value.bytes();
  }
  for (const Parameter& parameter : net_->distinct_parameters()) history += parameter.value.bytes();
  const size_t largest = std::max(weights * (settings_.snapshot_diff() ? 2 : 1),
                                  history * trainer_->histories().size());
  require(largest + config_.train_net.ByteSizeLong() < INT_MAX,
          "{}: a snapshot would take {}, and the binary format ends at 2 GiB; set snapshot_format: "
          "HDF5",
          config_.origin("snapshot_format"), format_bytes(largest));
}

LoadReport Solver::load_weights(const std::vector<std::string>& paths) {
  log_info("Finetuning from " + join(paths));
  std::vector<Net*> nets = {net_.get()};
  for (const auto& net : test_nets_) nets.push_back(net.get());
  LoadReport report = framework::load_weights(nets, paths);
  log_report(report);
  return report;
}

void Solver::solve() {
  runtime_->prepare();
  require_equal_ranks();
  log_info("Solving " + net_->config().name());
  log_info("Learning Rate Policy: " + settings_.lr_policy());
  step(settings_.max_iter() - iteration_);
  if (settings_.snapshot_after_train() && snapshot_iteration_ != iteration_) snapshot();
  require_equal_ranks();
  if (stopping_) {
    log_info("Optimization stopped early.");
    return;
  }
  if (is_due(iteration_, settings_.display())) {
    trainer_->queue_pass_alone(iteration_);
    queue_loss_copy(0);
    const float loss = smoothed_loss(1);
    log_info(fmt::format("Iteration {}, loss = {:g}", iteration_, loss));
    metrics_sink_(iteration_, {{"loss", loss}});
  }
  if (is_due(iteration_, settings_.test_interval())) test_all();
  log_info("Optimization Done.");
}

void Solver::step(int64_t iterations) {
  runtime_->prepare();
  if (iteration_ == 0 && iterations > 0) warn_of_untyped_fillers(*net_);
  stopping_ = false;
  first_iteration_ = displayed_iteration_ = iteration_;
  displayed_at_ = Clock::now();
  const int64_t end = iteration_ + iterations;
  Progress progress(
      "Training", iteration_, end,
      batch_size(config_.train_net) * settings_.iter_size() * runtime_->ranks().count());
  while (iteration_ < end && !stopping_) {
    if (is_due(iteration_, settings_.test_interval()) &&
        (iteration_ > 0 || settings_.test_initialization())) {
      test_all();
    }
    if (!stopping_) iterate();
    progress.update(iteration_, displayed_loss_);
    progress.watch_data(*net_);
  }
  runtime_->ranks().together([&] { finish_snapshot(); });
  check_status();
}

void Solver::check_status() {
  if (snapshot_logged_.valid()) snapshot_logged_.wait();
  runtime_->ranks().together([&] { runtime_->check_status(); });
}

void Solver::iterate() {
  const float rate = learning_rate(settings_, iteration_, rate_drops_);
  // The loss leaves the device only if a log line will include it.
  const int interval = settings_.display();
  const bool logged =
      interval > 0 && (interval - iteration_ % interval) % interval < settings_.average_loss();
  trainer_->queue_step(iteration_, rate, [&](int pass) {
    if (logged) queue_loss_copy(pass);
  });
  if (is_due(iteration_, interval)) {
    display(rate);
  } else if (is_due(iteration_, kPollInterval)) {
    runtime_->ranks().together([&] { runtime_->poll_status(); });
  }
  ++iteration_;
  if (is_due(iteration_, settings_.snapshot())) begin_snapshot();
  if (writing_.valid() && writing_.wait_for(Clock::duration::zero()) == std::future_status::ready) {
    finish_snapshot();
  }
  poll_action();
}

void Solver::poll_action() {
  const Action action = action_source_ ? action_source_() : Action::none;
  const bool saves = action == Action::snapshot || action == Action::snapshot_and_stop;
  const bool stops = action == Action::stop || action == Action::snapshot_and_stop;
  const std::vector<double> votes = runtime_->ranks().sum({saves ? 1.0 : 0.0, stops ? 1.0 : 0.0});
  if (votes[0] > 0 && snapshot_iteration_ != iteration_) snapshot();
  if (votes[1] > 0) stopping_ = true;
}

void Solver::queue_loss_copy(int pass) {
  const int64_t slot = iteration_ % settings_.average_loss() * settings_.iter_size() + pass;
  const Pass& source = trainer_->pass();
  runtime_->stream().copy(static_cast<float*>(recent_losses_.data()) + slot,
                          source.results->address(source.loss), sizeof(float));
}

float Solver::smoothed_loss(int passes_of_last) {
  check_status();
  const int64_t window = settings_.average_loss();
  const int64_t first = std::max(first_iteration_, iteration_ - window + 1);
  double sum = 0;
  for (int64_t t = first; t <= iteration_; ++t) {
    const float* losses =
        static_cast<const float*>(recent_losses_.data()) + t % window * settings_.iter_size();
    const int passes = t == iteration_ ? passes_of_last : settings_.iter_size();
    for (int i = 0; i < passes; ++i) sum += double{losses[i]} / passes;
  }
  return static_cast<float>(runtime_->ranks().mean({sum})[0] / (iteration_ + 1 - first));
}

void Solver::display(float rate) {
  const float loss = smoothed_loss(settings_.iter_size());
  const Clock::time_point now = Clock::now();
  const double seconds = std::chrono::duration<double>(now - displayed_at_).count();
  const double speed = (iteration_ - displayed_iteration_) / seconds;
  log_info(fmt::format("Iteration {} ({:g} iter/s, {:g}s/{} iters), loss = {:g}", iteration_, speed,
                       seconds, settings_.display(), loss));
  displayed_loss_ = loss;
  displayed_at_ = now;
  displayed_iteration_ = iteration_;
  Metrics metrics =
      log_outputs("Train", "train/", trainer_->pass(),
                  runtime_->ranks().mean(output_values(trainer_->pass(), runtime_->stream())));
  log_info(fmt::format("Iteration {}, lr = {:g}", iteration_, rate));
  metrics.insert(metrics.begin(),
                 {{"loss", loss}, {"rate", rate}, {"iterations_per_second", speed}});
  metrics_sink_(iteration_, metrics);
}

void Solver::test_all() {
  for (int i = 0; i < std::ssize(test_nets_) && !stopping_; ++i) test(i);
}

std::optional<OutputMeans> Solver::test_batches(int index) {
  Pass& pass = test_passes_.at(index);
  const int batches = settings_.test_iter(index);
  // As in Caffe, each test reads on from where the one before it stopped.
  const int64_t earlier_tests = std::max<int64_t>(
      0, iteration_ / settings_.test_interval() - (settings_.test_initialization() ? 0 : 1));
  const int64_t first = earlier_tests * batches, end = first + batches;
  Ranks& ranks = runtime_->ranks();
  OutputMeans means{std::vector<double>(output_count(pass))};
  for (int64_t turn = first / ranks.count(); turn * ranks.count() < end; ++turn) {
    poll_action();
    if (stopping_) return std::nullopt;
    if (ranks.batch_of(turn) < first || ranks.batch_of(turn) >= end) continue;
    test_nets_[index]->load(pass, {.pass = turn});
    runtime_->run(*pass.program);
    const std::vector<double> values = output_values(pass, runtime_->stream());
    for (size_t j = 0; j < values.size(); ++j) means.outputs[j] += values[j] / batches;
    if (settings_.test_compute_loss()) {
      means.loss += double{pass.results->read(runtime_->stream(), pass.loss).values[0]} / batches;
    }
  }
  check_status();
  return OutputMeans{ranks.sum(means.outputs), ranks.sum({means.loss})[0]};
}

std::vector<double> Solver::test(int index) {
  check_status();
  average_statistics();
  log_info(fmt::format("Iteration {}, Testing net (#{})", iteration_, index));
  const auto go_on = [&](const Pass& /*pass*/, int64_t /*first*/, int64_t /*samples*/) {
    poll_action();
    return !stopping_;
  };
  const bool whole = whole_sets_.contains(index);
  const auto means = whole ? whole_sets_.at(index)->score(go_on) : test_batches(index);
  if (!means) {
    log_info("Test interrupted.");
    return {};
  }
  if (settings_.test_compute_loss()) log_info(fmt::format("Test loss: {:g}", means->loss));
  const std::string prefix = index == 0 ? "test/" : fmt::format("test{}/", index);
  const Pass& pass = whole ? whole_sets_.at(index)->pass() : test_passes_.at(index);
  metrics_sink_(iteration_, log_outputs("Test", prefix, pass, means->outputs));
  return means->outputs;
}

std::string Solver::snapshot() {
  check_status();
  std::string path = begin_snapshot();
  runtime_->ranks().together([&] { finish_snapshot(); });
  return path;
}

void Solver::finish_snapshot() {
  if (writing_.valid()) writing_.get();
}

std::string Solver::begin_snapshot() {
  finish_snapshot();
  runtime_->prepare();
  const bool hdf5 = format() == WeightFormat::hdf5;
  const auto path_of = [&](const char* kind) {
    return fmt::format("{}_iter_{}.{}{}", settings_.snapshot_prefix(), iteration_, kind,
                       hdf5 ? ".h5" : "");
  };
  std::string path = path_of("solverstate");
  average_statistics();
  snapshot_iteration_ = iteration_;
  if (runtime_->ranks().rank() > 0) return path;

  const ParameterStore& store = runtime_->parameters();
  std::vector<const Storage*> sources = trainer_->state();
  sources.insert(sources.end(), {store.weights.get(), store.statistics.get()});
  if (settings_.snapshot_diff()) sources.push_back(store.gradients.get());
  snapshot_copy_.copy_from(sources, runtime_->stream());
  Event copied(snapshot_stream_.device());
  copied.record(runtime_->stream());
  snapshot_stream_.wait(copied);
  std::promise<void> logged;
  snapshot_logged_ = logged.get_future();
  writing_ = std::async(std::launch::async, &Solver::write_snapshot, this,
                        SolverState{.iteration = iteration_,
                                    .weights_path = path_of("caffemodel"),
                                    .rate_drops = rate_drops_,
                                    .seed = runtime_->options().seed,
                                    .type = settings_.type()},
                        path, std::move(logged));
  return path;
}

void Solver::write_snapshot(SolverState state, const std::string& path, std::promise<void> logged) {
  snapshot_stream_.synchronize();
  const ReadValues read = [&](const Tensor& view) {
    return snapshot_copy_.read(snapshot_stream_, view);
  };
  if (trainer_->has_failed(read)) return;  // the training loop is about to say why
  const char* kind = format() == WeightFormat::hdf5 ? "HDF5" : "binary proto";
  log_info(fmt::format("Snapshotting to {} file {}", kind, state.weights_path));
  log_info(fmt::format("Snapshotting solver state to {} file {}", kind, path));
  logged.set_value();
  save_weights(*net_, state.weights_path, format(), settings_.snapshot_diff(), read);

  state.loss_scaling = trainer_->loss_scaling(read);
  for (const auto& history : trainer_->histories()) {
    for (const Parameter& parameter : net_->distinct_parameters()) {
      const Tensor& value = parameter.value;
      state.history.push_back(parameter.record->kind == ParameterKind::statistic
                                  ? Array{value.sizes, std::vector<float>(value.count())}
                                  : read(ParameterStore::view_in(*history, value)));
    }
  }
  write_solver_state(state, path, format());
}

void Solver::restore(const std::string& path) {
  log_info("Resuming from " + path);
  const SolverState state = read_solver_state(path);
  const std::vector<Parameter> parameters = net_->distinct_parameters();
  const auto& histories = trainer_->histories();
  require(
      state.type.empty() || state.type == settings_.type(),
      "{} has the history blobs of {}, but the solver's type is {}; set that type again. To keep "
      "only the weights, use -weights",
      path, state.type, settings_.type());
  require(state.history.size() == parameters.size() * histories.size(),
          "{} has {} history blobs, but {} on this net needs {}; it is cut short, or from another "
          "net or solver type. To keep only the weights, use -weights",
          path, state.history.size(), settings_.type(), parameters.size() * histories.size());
  if (state.seed) runtime_->set_seed(*state.seed);
  runtime_->prepare();

  const std::string weights = weights_of(state, path);
  const std::vector<std::string> classes = read_class_names(weights), now = net_->class_names();
  require(
      classes.empty() || now.empty() || classes == now,
      "{} was trained on the classes {}, but now they are {}; restore the folders, or fine-tune "
      "with -weights",
      weights, join(classes, 10), join(now, 10));
  const LoadReport report =
      within(path, [&] { return framework::load_weights({net_.get()}, {weights}); });
  require(report.fresh.empty(), "{} lacks the layers {}; it is cut short, or from another net",
          weights, join(report.fresh, 8));

  for (size_t i = 0; i < state.history.size(); ++i) {
    const Parameter& parameter = parameters[i % parameters.size()];
    const Array array = within(fmt::format("{}: history of {}", path, parameter.record->name),
                               [&] { return fitted(state.history[i], parameter.value.sizes); });
    if (parameter.record->kind == ParameterKind::statistic) continue;
    Storage& history = *histories[i / parameters.size()];
    history.write(runtime_->stream(), ParameterStore::view_in(history, parameter.value),
                  array.values);
  }
  iteration_ = state.iteration;
  rate_drops_ = state.rate_drops;
  trainer_->set_loss_scaling(state.loss_scaling);
}

}  // namespace cortado::framework
