#include "framework/train/start.hpp"

#include <algorithm>
#include <filesystem>

#include "data/files.hpp"
#include "data/unicode.hpp"
#include "framework/checkpoint/blobs.hpp"
#include "framework/checkpoint/loading.hpp"
#include "framework/checkpoint/model.hpp"
#include "framework/checkpoint/snapshot_files.hpp"
#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/net/recording/held_out.hpp"
#include "framework/spelling.hpp"
#include "framework/train/given_fields.hpp"

namespace cortado::framework {
namespace {

namespace fs = std::filesystem;

// A file that is gone passes by its name. A state that does not tell is older than any new weights.
void require_same_start(const SolverState& state, const std::string& path,
                        const std::vector<std::string>& weights) {
  const std::vector<FirstWeights> first = state.first_weights.value_or(std::vector<FirstWeights>());
  const auto same = [](const std::string& given, const FirstWeights& before) {
    return data::path_exists(given) ? weights_fingerprint(given) == before.fingerprint
                                    : given == before.path;
  };
  const auto older = [&](const std::string& given) {
    return !data::path_exists(given) || fs::last_write_time(given) <= fs::last_write_time(path);
  };
  if (state.first_weights ? std::ranges::equal(weights, first, same)
                          : std::ranges::all_of(weights, older))
    return;
  fail(
      "the run that wrote {} did not begin from {}. To continue that run, leave out the weights; "
      "to "
      "start from them, leave out -resume or change snapshot_prefix",
      path, join(weights));
}

void require_same_classes(const NetCore& net, const WeightsFile& file) {
  const auto names = [](const proto::Classes& classes) {
    std::vector<std::string> sorted = named_classes(classes);
    for (std::string& name : sorted) name = data::to_nfc(name);
    std::ranges::sort(sorted);
    return sorted;
  };
  const std::vector<std::string> before = names(file.model.classes()), now = names(net.classes);
  require(
      before.empty() || now.empty() || before == now,
      "{} was trained on the classes {}, but now they are {}; restore the folders, or fine-tune "
      "with -weights",
      file.path, join(before, 10), join(now, 10));
}

// A -set that is forgotten would go on with another net, or with other preprocessing. Another batch
// size is neither, and is usual on another card.
void require_same_variables(const SolverConfig& config, const proto::Model& model) {
  proto::NetRecipe now = config.train_net.recipe();
  for (const proto::NetParameter& net : config.test_nets) now.MergeFrom(net.recipe());
  const proto::NetRecipe trained = trained_variables(model);
  for (const auto& before : trained.variable()) {
    const auto same_name = [&](const auto& other) { return other.name() == before.name(); };
    const auto found = std::ranges::find_if(now.variable(), same_name);
    if (!before.given() || found == now.variable().end() || found->given() ||
        before.name() == "batch")
      continue;
    const auto line = [](const std::string& text) { return text.substr(0, text.find('\n')); };
    require(found->text() == before.text(),
            "its run had {} from -set, but this one has {}; give -set {} again, with the old value "
            "or a new one",
            line(before.text()), line(found->text()), before.name());
  }
}

void restore_weights(Run& run, const std::string& path) {
  std::vector<WeightsFile> files = read_weights_files({path});
  NetCore& net = run.net.core();
  require_same_variables(run.config, files[0].model);
  require_same_classes(net, files[0]);
  require_same_share(run.settings, files[0].model);
  warn_of_other_share(net, files[0].model);
  if (files[0].model.classes().ByteSizeLong() == 0) *files[0].model.mutable_classes() = net.classes;
  const LoadReport report = load_files(run.nets(), files, WeightsUse::as_trained,
                                       "To train this layer afresh, rename it and use -weights");
  require(report.fresh.empty(), "{} lacks the layers {}; it is cut short, or from another net",
          path, join(report.fresh, 8));
  for (const Net* each : run.nets()) each->core().require_data();
}

void restore_history(Run& run, const SolverState& state) {
  const std::vector<Parameter> parameters = run.net.distinct_parameters();
  for (size_t i = 0; i < state.history.size(); ++i) {
    const Parameter& parameter = parameters[i % parameters.size()];
    const Array array = within("history of " + parameter.record->name,
                               [&] { return fitted(state.history[i], parameter.value.sizes); });
    if (parameter.record->kind == ParameterKind::statistic) continue;
    Storage& history = *run.trainer->histories()[i / parameters.size()];
    history.write(run.context->stream(), ParameterStore::view_in(history, parameter.value),
                  array.values);
  }
}

// The net has the snapshot's file of weights, which is their average if the state has others.
void restore_average(Run& run, const SolverState& state) {
  WeightAverage* average = run.trainer->average();
  if (average != nullptr) average->forget();
  if (state.live_weights.empty()) return;
  if (average != nullptr) average->start();
  const std::vector<Parameter> parameters = run.net.distinct_parameters();
  require(state.live_weights.size() == parameters.size(), "it is damaged");
  for (size_t i = 0; i < parameters.size(); ++i)
    run.net.write(parameters[i], fitted(state.live_weights[i], parameters[i].value.sizes).values);
}

void restore_carried(Run& run, const SolverState& state, const std::string& path) {
  bool lacks = false;
  for (const auto& [name, storage] : carried_states(run)) {
    storage->clear(run.context->stream());
    lacks |= !state.carried.contains(name);
    if (state.carried.contains(name))
      storage->write(run.context->stream(), storage->front(), state.carried.at(name).values);
  }
  if (lacks)
    log_warning(path +
                " has no recurrent state for this batch size and these ranks, so that starts at 0");
}

}  // namespace

LoadReport fine_tune(Run& run, Snapshots& snapshots, const std::vector<std::string>& paths) {
  log_info("Finetuning from " + join(paths));
  run.prepare();
  LoadReport report = load_files(run.nets(), read_weights_files(paths), WeightsUse::fine_tuning,
                                 "To train this layer afresh, rename it");
  log_report(report);
  if (run.trainer->average() != nullptr) run.trainer->average()->forget();
  for (const std::string& path : paths) {
    snapshots.prefix.keep(path);
    snapshots.first_weights.push_back({path, weights_fingerprint(path)});
  }
  snapshots.saved_iteration = -1;
  return report;
}

void restore_state(Run& run, Snapshots& snapshots, const std::string& path,
                   const std::vector<std::string>& weights) {
  log_info("Resuming from " + path);
  const SolverState state = read_solver_state(path);
  const std::string& type = run.settings.type();
  const size_t blobs = run.net.distinct_parameters().size() * run.trainer->histories().size();
  require(
      state.type.empty() || state.type == type,
      "{} has the history blobs of {}, but the solver's type is {}; set that type again. To keep "
      "only the weights, use -weights",
      path, state.type, type);
  require(state.history.size() == blobs,
          "{} has {} history blobs, but {} on this net needs {}; it is cut short, or from another "
          "net or solver type. To keep only the weights, use -weights",
          path, state.history.size(), type, blobs);
  if (!weights.empty()) require_same_start(state, path, weights);
  within(path, [&] { require_same_fields(run.config, state.given); });
  const std::string own_weights = weights_of(state, path);
  if (state.seed) run.context->set_seed(*state.seed);
  run.prepare();
  within(path, [&] {
    restore_weights(run, own_weights);
    restore_average(run, state);
    restore_history(run, state);
  });
  restore_carried(run, state, path);
  if (const std::string now = precision_name(run.context->options().precision);
      !state.precision.empty() && state.precision != now) {
    log_warning(fmt::format("the run was in {0} and goes on in {1}; -precision {0} would keep it",
                            state.precision, now));
  }
  run.trainer->set_loss_scaling(state.loss_scaling);
  run.net.clear_gradients();
  run.net.core().next_pass = state.iteration * run.settings.iter_size();
  run.iteration = state.iteration;
  run.rate_drops = state.rate_drops;
  if (run.best) {
    run.best->record =
        state.best.by() == run.settings.best_by() ? state.best : proto::SolverState::Best();
    run.best->record.set_by(run.settings.best_by());
  }

  std::error_code absent;
  snapshots.prefix.continue_from(path);
  snapshots.saved_iteration =
      fs::equivalent(path, snapshots.prefix.state_path(run.iteration), absent) ? run.iteration : -1;
  snapshots.first_weights = state.first_weights.value_or(std::vector<FirstWeights>());
  for (const std::string& given : weights) {
    snapshots.prefix.keep(given);
    if (!state.first_weights)
      snapshots.first_weights.push_back(
          {given, data::path_exists(given) ? weights_fingerprint(given) : 0});
  }
}

void go_to_start(Run& run, Snapshots& snapshots, const Start& start) {
  std::vector<std::string> weights = start.weights;
  if (weights.empty() && start.snapshot.empty()) {
    for (const std::string& listed : run.settings.weights())
      std::ranges::copy(split_commas(listed), std::back_inserter(weights));
  }
  Ranks& ranks = run.ranks();
  std::string snapshot = start.snapshot;
  ranks.together([&] {
    require(snapshot.empty() || weights.empty(),
            "give -snapshot to resume or -weights to fine-tune, not both");
    require(snapshot.empty() || !start.resume,
            "give -snapshot to name a snapshot or -resume to find the newest, not both");
    if (!start.resume || ranks.rank() > 0) return;
    snapshots.prefix.lock();
    snapshot = newest_whole_snapshot(run.settings.snapshot_prefix()).value_or("");
    if (snapshot.empty()) log_info("There is no snapshot to resume from, so the run starts afresh");
  });
  if (start.resume) snapshot = ranks.gather(snapshot)[0];
  ranks.together([&] {
    if (snapshot.empty() && !weights.empty()) fine_tune(run, snapshots, weights);
    if (snapshot.empty()) return;
    restore_state(run, snapshots, snapshot, weights);
    require(run.iteration <= run.settings.max_iter() || !run.settings.has_max_iter(),
            "{} is at iteration {}, past this run's end at {}; raise max_iter or epochs, name an "
            "earlier state with -snapshot, or change snapshot_prefix to start a new run",
            snapshot, run.iteration, run.settings.max_iter());
    if (!weights.empty())
      log_info(fmt::format("Not loading {}: the snapshot began from it", join(weights)));
  });
}

}  // namespace cortado::framework
