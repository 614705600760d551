#include "framework/train/run.hpp"

#include <algorithm>
#include <climits>
#include <sstream>

#include "data/random.hpp"
#include "framework/checkpoint/image_layers.hpp"
#include "framework/infer/mirrored.hpp"
#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/spelling.hpp"
#include "framework/train/groups.hpp"

namespace cortado::framework {
namespace {

// What ranks must agree on, a line for each item. Where an item was read from does not matter.
std::string shared_settings(const SolverConfig& config, const RunOptions& options) {
  std::string all = config.settings.DebugString() + net_text(config.train_net);
  for (const proto::NetParameter& net : config.test_nets) all += net_text(net);
  std::string text = fmt::format("device {}\nprecision {}\nreduce_bf16 {}\n",
                                 options.device.is_cuda() ? "GPU" : "CPU",
                                 precision_name(options.precision), options.reduce_in_bf16);
  std::istringstream lines(all);
  for (std::string line; std::getline(lines >> std::ws, line);) {
    if (!line.starts_with("origin: ")) text += line + "\n";
  }
  return text;
}

// An output of the net goes before a measure of its name.
void add_measures(std::vector<Score>& scores, const Measures& measures) {
  for (const auto& [name, value] : measures.overall) {
    if (std::ranges::count(scores, name, &Score::name) == 0)
      scores.push_back({{name}, std::nullopt, value});
  }
}

}  // namespace

RunOptions settle_training(const SolverConfig& config, RunOptions options) {
  const std::shared_ptr<Ranks> ranks = options.ranks;
  ranks->together([&] { options = settled(options, config.train_net, config.settings); });
  if (ranks->count() == 1) {
    options.reduce_in_bf16 = false;
    return options;
  }
  ranks->require_same(shared_settings(config, options), "give all the same configs and flags");
  options.seed = std::stoull(ranks->gather(std::to_string(options.seed))[0]);
  ranks->connect(options.device);
  log_info(fmt::format("Training on {} ranks, each with a batch of its own", ranks->count()));
  return options;
}

Run::Run(SolverConfig solver, const RunOptions& options)
    : config(std::move(solver)),
      context(std::make_shared<RunContext>(options)),
      net(std::make_shared<NetCore>(config.train_net, context)) {
  net.core().require_data();
  count_epochs();
  const std::vector<std::string> classes = named_classes(net.core().classes);
  if (!classes.empty()) {
    const auto task = net.core().classes.task();
    const char* what = task == proto::SourceParameter::TAGS      ? "tags"
                       : task == proto::SourceParameter::NUMBERS ? "numbers"
                                                                 : "classes";
    log_info(fmt::format("{} {}: {}", classes.size(), what, join(classes, 10)));
  }
  for (int i = 0; i < std::ssize(config.test_nets); ++i)
    add_test(config.test_nets[i], settings.test_iter(i));
  apply_groups(config, net.core());
  trainer.emplace(net.core(), settings, config.divergence_cure);
  if (!settings.best_by().empty()) {
    const Pass& test = tests.at(0).pass();
    std::vector<Score> results = scores_of(test, std::vector<double>(test.output_count()));
    Ranks alone;
    if (tallies[0]) add_measures(results, tallies[0]->measures(alone));
    best.emplace(config, results);
  }
}

void Run::add_test(proto::NetParameter test, int batches) {
  give_trained_images(test, image_layers(net.core()));
  if (settings.test_mirror()) add_mirrored_views(test);
  NetCore& core =
      test_nets.emplace_back(std::make_shared<NetCore>(std::move(test), context)).core();
  line_up_classes(core, net.core().classes, "the training net");
  core.require_data();
  // A classifier has its Accuracy layer, which costs less.
  const bool judged_by_measure = tests.empty() && !settings.best_by().empty() &&
                                 !core.first_sizes.contains(settings.best_by());
  const std::optional<Tally>& tally = tallies.emplace_back(
      judged_by_measure || core.classes.task() != proto::SourceParameter::CLASSES ? Tally::of(core)
                                                                                  : std::nullopt);
  const std::string uneven =
      tests.emplace_back(core, batches, tally ? tally->blobs() : std::set<std::string>())
          .unevenness();
  if (!uneven.empty())
    log_warning(fmt::format("{}: {}; test_iter: 0 would score each once",
                            config.origin("test_iter"), uneven));
}

std::optional<Scores> Run::score(int test, const WholeSet::Visit& visit, int64_t earlier_tests) {
  std::optional<Tally> tally = tallies.at(test);
  const auto count = [&](const Pass& pass, int64_t first, int64_t samples) {
    if (tally && samples > 0) tally->add(pass);
    return visit(pass, first, samples);
  };
  std::optional<Scores> scores = tests.at(test).score(count, earlier_tests);
  if (scores && tally) add_measures(scores->outputs, tally->measures(ranks()));
  return scores;
}

// Rewrites the settings that count epochs as those that count iterations.
void Run::count_epochs() {
  proto::SolverParameter& s = config.settings;
  const auto iterations = [&](const char* field, int64_t epochs) {
    const data::Feed* feed = net.core().feed();
    require(feed != nullptr && feed->epoch_size() > 0,
            "{}: {} needs a net that reads a data set; count iterations instead",
            config.origin(field), field);
    const int64_t samples = feed->batch_size() * s.iter_size() * ranks().count();
    const int64_t per_epoch = (feed->epoch_size() + samples - 1) / samples;
    require(epochs <= INT_MAX / per_epoch, "{}: {} epochs of {} iterations pass the limit of {}",
            config.origin(field), epochs, per_epoch, INT_MAX);
    return static_cast<int>(epochs * per_epoch);
  };
  if (s.epochs() > 0) {
    s.set_max_iter(iterations("epochs", s.epochs()));
    epoch_iterations = s.max_iter() / s.epochs();
    log_info(fmt::format("{} epochs of {} samples are {} iterations", s.epochs(),
                         net.core().feed()->epoch_size(), s.max_iter()));
  }
  if (s.warmup_epochs() > 0) s.set_warmup_iter(iterations("warmup_epochs", s.warmup_epochs()));
  if (s.test_epochs() > 0) s.set_test_interval(iterations("test_epochs", s.test_epochs()));
  if (s.snapshot_epochs() > 0) s.set_snapshot(iterations("snapshot_epochs", s.snapshot_epochs()));
  for (proto::ParamGroup& group : *s.mutable_param_group()) {
    if (group.epochs() > 0) group.set_max_iter(iterations("param_group", group.epochs()));
  }
  if (s.step_epochs().empty()) return;
  s.clear_stepvalue();
  for (const uint32_t epochs : s.step_epochs()) s.add_stepvalue(iterations("step_epochs", epochs));
  s.set_stepsize(s.stepvalue(0));
}

std::vector<Net*> Run::nets() {
  std::vector<Net*> all = {&net};
  for (Net& test : test_nets) all.push_back(&test);
  return all;
}

void Run::prepare() {
  if (prepared_) return context->prepare();
  context->prepare(batch_size(config.train_net), [&](int64_t batch, const RunOptions& limited) {
    SolverConfig smaller = config;
    set_batch_size(smaller.train_net, batch);
    return Run(smaller, limited).context->compile();
  });
  prepared_ = true;
}

void Run::require_equal_ranks() {
  if (ranks().count() == 1) return;
  std::string text;
  for (const Net* each : nets()) {
    const data::Feed* feed = each->core().feed();
    text += fmt::format("{} {} samples\n", feed != nullptr ? feed->epoch_size() : 0,
                        each == &net ? "training" : "test");
  }
  const Storage& flat = *context->parameters().weights;
  const std::vector<float> weights = flat.read(context->stream(), flat.front()).values;
  const std::string_view bytes(reinterpret_cast<const char*>(weights.data()),
                               weights.size() * sizeof(float));
  text += fmt::format("iteration {}\nweights with the hash {:x}", iteration, data::mix(0, bytes));
  ranks().require_same(text, "give every rank the same files, kind of CPU and number of threads");
}

// The sums are in double precision, so that statistics that are already equal keep their bits.
void Run::average_statistics() {
  std::vector<Storage*> all = {context->parameters().statistics.get()};
  if (ranks().count() == 1 || all[0]->front().count() == 0) return;
  if (trainer->average() != nullptr) all.push_back(trainer->average()->statistics.get());
  for (Storage* flat : all) {
    const std::vector<float> own = flat->read(context->stream(), flat->front()).values;
    const std::vector<double> means = ranks().mean({own.begin(), own.end()});
    flat->write(context->stream(), flat->front(), {means.begin(), means.end()});
  }
}

}  // namespace cortado::framework
