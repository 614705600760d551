#include "framework/infer/results.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "data/files.hpp"
#include "data/sets/parts.hpp"
#include "framework/checkpoint/image_layers.hpp"
#include "framework/config/net_config.hpp"
#include "framework/infer/evaluation.hpp"
#include "framework/infer/mirrored.hpp"
#include "framework/infer/read_source.hpp"
#include "framework/infer/seen_image.hpp"
#include "framework/log.hpp"
#include "framework/net/recording/held_out.hpp"
#include "framework/net/recording/image_source.hpp"
#include "framework/onnx/import.hpp"
#include "framework/study/precision_gain.hpp"

namespace cortado::framework {
namespace {

constexpr int kBatchesOfNoSet = 50;
constexpr const char* kHeldOutPart = "HELD_OUT";

class WorstMistakes {
 public:
  WorstMistakes(const NetCore& net, int count) : net_(net), count_(count) {
    const auto& layers = net.config.layer();
    const auto images = std::ranges::find_if(layers, reads_images);
    if (count > 0 && images != layers.end()) images_ = static_cast<int>(images - layers.begin());
  }

  // Those that a pass must keep.
  std::set<std::string> blobs() const {
    return images_ ? std::set{net_.config.layer(*images_).top(0)} : std::set<std::string>();
  }

  // `found` are of this pass, whose batch starts at the sample `first`.
  void add(std::vector<Mistake> found, const Pass& pass, int64_t first) {
    for (Mistake& mistake : found) {
      mistake.sample += first;
      all.push_back(std::move(mistake));
    }
    std::ranges::stable_sort(all, std::greater(), [](const Mistake& mistake) {
      return std::isnan(mistake.error) ? INFINITY : mistake.error;
    });
    all.resize(std::min(all.size(), count_));
    const auto fed = std::ranges::find_if(
        net_.layers, [](const LayerState& layer) { return layer.feed != nullptr; });
    std::optional<Array> batch;
    for (Mistake& mistake : all) {
      if (mistake.sample < first || fed == net_.layers.end()) continue;
      mistake.file = fed->feed->describe(net_.feed_key(*fed), mistake.sample);
      if (!images_) continue;
      if (!batch)
        batch = pass.results->read(net_.context->stream(), pass.blobs.at(*blobs().begin()));
      if (batch->sizes.size() == 4)
        mistake.image = seen_image(net_, *images_, *batch, mistake.sample - first);
    }
  }

  std::vector<Mistake> all;

 private:
  const NetCore& net_;
  const size_t count_;
  std::optional<int> images_;  // the layer
};

void log_batch(const Pass& pass, int batch, Stream& stream) {
  for (const Score& score : scores_of(pass, pass.output_values(stream)))
    log_info(fmt::format("Batch {}, {} = {:g}", batch, score.output.name, score.value));
}

ReadSource read_to_score(NetSource source, const std::string& data) {
  require(!source.weights.empty() || brings_weights(source.prototxt),
          "name the weights to score with -weights");
  // An ONNX model has layers of data only once it is given some.
  if (onnx::has_onnx_name(source.prototxt.empty() ? source.weights.back() : source.prototxt) &&
      !data.empty())
    source.overrides.values.try_emplace("test_data", data);
  source.phase = proto::TEST;
  return ReadSource(std::move(source), Fetch::if_no_weights);
}

// For a layer that would read a share, and is to read all of `source` instead.
void warn_if_trained_on(const proto::LayerParameter& layer, const std::string& source) {
  const std::string trained_on = source_of(with_training_source(layer));
  std::error_code ignored;
  if (data::path_exists(trained_on) && !std::filesystem::equivalent(trained_on, source, ignored) &&
      !is_shared_source(layer, source))
    return;
  log_warning(fmt::format(
      "If {0} is the set that the net was trained on, the results flatter it; -data {0} -part "
      "held_out scores only the images that were held out",
      source));
}

// The test of the weights may have read a share, from a source that a variable or another config
// has replaced. If that is the same set in a new place, it still gives only the share.
void follow_moved_share(proto::NetParameter& config, const proto::Model& model) {
  for (proto::LayerParameter& layer : *config.mutable_layer()) {
    const proto::LayerParameter* before =
        reads_images(layer) ? counterpart(layer, model.image_layer()) : nullptr;
    if (before == nullptr || !reads_a_share(*before, /*training=*/false) ||
        reads_a_share(layer, /*training=*/false))
      continue;
    const std::string source = source_of(layer);
    if (is_shared_source(layer, source)) {
      move_shared_source(layer, source);
    } else if (data::path_exists(source)) {
      warn_if_trained_on(layer, source);
    }
  }
}

// Readies the layer of images for `source`, and returns what it must read in place of its own.
std::string redirect(proto::NetParameter& config, const std::string& source,
                     const Scoring& scoring) {
  require(std::ranges::count_if(config.layer(), reads_images) == 1,
          "-data needs a net with one Data or ImageData layer");
  proto::LayerParameter& layer = *std::ranges::find_if(*config.mutable_layer(), reads_images);
  const bool shares = reads_a_share(layer, /*training=*/false);
  if (scoring.part == kHeldOutPart) {
    require(shares, "-part held_out: this net's test held no share out of training; leave it out");
    require(data::path_exists(source), "there is no file or folder {}", source);
    move_shared_source(layer, source);
    return "";
  }
  if (shares) warn_if_trained_on(layer, source);
  if (layer.source_param().has_part()) layer.mutable_source_param()->clear_part();
  if (proto::SourceParameter::Part part = {};
      proto::SourceParameter::Part_Parse(scoring.part, &part))
    layer.mutable_source_param()->set_part(part);
  return source;
}

// What to add to an error if the net's own images are not where it says.
std::string cure_for_moved_data(const proto::NetParameter& config) {
  for (const proto::LayerParameter& layer : config.layer()) {
    const bool shares = reads_a_share(layer, /*training=*/false);
    const std::string source = source_of(shares ? with_training_source(layer) : layer);
    if (!reads_images(layer) || data::path_exists(source) || data::path_exists(source + ".gz"))
      continue;
    return fmt::format(". If the data has moved, name it with -data PATH{}",
                       shares ? " -part held_out" : "");
  }
  return "";
}

}  // namespace

Results score_set(NetSource source, const RunOptions& options, const Scoring& scoring) {
  const bool mirror = source.mirror;
  const std::string scored = scoring.part == kHeldOutPart ? data::source_to_train_on(scoring.data)
                                                          : data::source_to_score(scoring.data);
  if (scored != scoring.data) log_info("Scoring " + scored);
  const ReadSource read = read_to_score(std::move(source), scored);
  proto::NetParameter config = read.config;
  if (scored.empty()) follow_moved_share(config, read.model);
  const DataOptions data{.source = scored.empty() ? "" : redirect(config, scored, scoring)};
  if (mirror) add_mirrored_views(config);
  const RunOptions own = settled(options, config);
  std::unique_ptr<Net> net;
  try {
    net = make_net(config, own, data);
  } catch (const Error& error) {
    throw Error(error.what() + (scored.empty() ? cure_for_moved_data(config) : ""), error.kind());
  }
  NetCore& core = net->core();
  log_gain_of_auto(core);
  const int batches = scoring.whole_set       ? 0
                      : scoring.batches > 0   ? scoring.batches
                      : WholeSet::suits(core) ? 0
                                              : kBatchesOfNoSet;

  std::optional<Tally> tally = Tally::of(core);
  require(!scoring.needs_confusion || (tally && (tally->task() == data::Task::classes ||
                                                 tally->task() == data::Task::masks)),
          "{}: a confusion matrix needs classes, which a SoftmaxWithLoss or an Accuracy layer "
          "would show",
          config.origin());
  WorstMistakes worst(core, scoring.mistakes);
  std::set<std::string> blobs = worst.blobs();
  if (tally) blobs.merge(tally->blobs());
  Evaluation evaluation(core, batches, blobs);
  core.context->prepare(batch_size(config), [&](int64_t batch, const RunOptions& limited) {
    set_batch_size(config, batch);
    const auto smaller = make_net(config, limited, data);
    const Evaluation probe(smaller->core(), 1, blobs);
    return smaller->core().context->compile();
  });
  read.load_into(*net, /*whole=*/true);
  tally = Tally::of(core);  // the weights' classes have a say in the task

  if (const std::string uneven = evaluation.unevenness(); !uneven.empty())
    log_warning(uneven + "; leave out -iterations to score each once");
  log_info(batches > 0 ? fmt::format("Running for {} iterations.", batches)
                       : fmt::format("Running for {} samples.", core.feed()->epoch_size()));
  Results results;
  int batch = 0;
  const auto visit = [&](const Pass& pass, int64_t first, int64_t samples) {
    if (core.feed() != nullptr) results.samples += samples;
    if (tally) worst.add(tally->add(pass), pass, first);
    if (batches > 0) log_batch(pass, batch++, core.context->stream());
    return true;
  };
  results.scores = evaluation.score(visit).value_or(Scores());
  log_info(fmt::format("Loss: {:g}", results.scores.loss));
  for (const Score& score : results.scores.outputs) log_info(score.text());
  if (!tally) return results;
  results.task = tally->task();
  results.names = tally->names();
  results.measures = tally->measures(core.context->ranks());
  results.confusion = tally->confusion();
  results.mistakes = std::move(worst.all);
  return results;
}

}  // namespace cortado::framework
