// Prediction runs the TEST phase up to its class scores or another blob, with its data layer
// pointed at the given images. So they are prepared by the code and settings that its tests use.
#include <algorithm>
#include <filesystem>

#include "data/files.hpp"
#include "data/formats/image_files.hpp"
#include "framework/checkpoint/model.hpp"
#include "framework/config/net_config.hpp"
#include "framework/config/net_text.hpp"
#include "framework/infer/confusion.hpp"
#include "framework/infer/given_images.hpp"
#include "framework/infer/read_source.hpp"
#include "framework/infer/whole_set.hpp"
#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/net/recording/image_source.hpp"
#include "framework/onnx/import.hpp"
#include "framework/spelling.hpp"
#include "framework/zoo/pretrained.hpp"

namespace cortado::framework {
namespace {

using proto::LayerParameter;
using proto::NetParameter;

constexpr const char* kProbabilities = "predicted probabilities";

// The blob of class scores. A net that ends in neither a loss nor a softmax has them last.
std::pair<int, std::string> scores_of(const NetParameter& net) {
  const std::optional<int> layer = scoring_layer(net, /*labelled=*/false);
  // An Accuracy may read probabilities, which must not go through a second softmax.
  for (int i = layer.value_or(0) - 1; i >= 0; --i) {
    const LayerParameter& before = net.layer(i);
    if (std::ranges::count(before.top(), net.layer(*layer).bottom(0)) == 0) continue;
    if (before.type() == "Softmax" && net.layer(*layer).type() == "Accuracy")
      return {i, before.bottom(0)};
    break;
  }
  if (layer) return {*layer, net.layer(*layer).bottom(0)};
  const LayerParameter& last = *net.layer().rbegin();
  require(
      last.type() == "InnerProduct" || last.type() == "Reshape",
      "{}: the net has no Softmax, SoftmaxWithLoss or Accuracy layer to tell its class scores by",
      net.origin());
  return {net.layer_size(), last.top(0)};
}

// Of the layers before `end`, those that lead to this blob.
NetParameter part_leading_to(const NetParameter& full, int end, const std::string& blob) {
  std::set<std::string> needed = {blob};
  std::vector<int> kept;
  for (int i = end - 1; i >= 0; --i) {
    const LayerParameter& layer = full.layer(i);
    if (std::ranges::none_of(layer.top(),
                             [&](const std::string& top) { return needed.contains(top); }))
      continue;
    needed.insert(layer.bottom().begin(), layer.bottom().end());
    kept.push_back(i);
  }
  NetParameter net = full;
  net.clear_layer();
  for (auto i = kept.rbegin(); i != kept.rend(); ++i) *net.add_layer() = full.layer(*i);
  return net;
}

// The layers that lead to the class scores, and a softmax.
NetParameter scoring_part(const NetParameter& full) {
  const auto [end, scores] = scores_of(full);
  NetParameter net = part_leading_to(full, end, scores);
  LayerParameter& softmax = *net.add_layer();
  softmax.set_name(kProbabilities);
  softmax.set_type("Softmax");
  softmax.add_bottom(scores);
  softmax.add_top(kProbabilities);
  return net;
}

NetParameter embedding_part(const NetParameter& full, const std::string& blob) {
  std::vector<std::string> tops;  // the last first
  for (const LayerParameter& layer : full.layer()) {
    for (const std::string& top : layer.top()) {
      if (std::ranges::count(tops, top) == 0) tops.insert(tops.begin(), top);
    }
  }
  require(std::ranges::count(tops, blob) > 0, "the net has no blob \"{}\". {}", blob,
          suggest(blob, tops, "From its end, it has " + join(tops, 8)));
  return part_leading_to(full, full.layer_size(), blob);
}

// Whether images of another size would fit the net's parameters too.
bool takes_any_size(const NetParameter& net, const LayerParameter& source) {
  const auto pools_all = [](const LayerParameter& layer) {
    return layer.pooling_param().global_pooling() || layer.type() == "SPP" ||
           layer.type() == "Reduction";
  };
  const auto multiplies = [](const LayerParameter& layer) {
    return layer.type() == "InnerProduct";
  };
  return source.transform_param().crop_size() > 0 || std::ranges::any_of(net.layer(), pools_all) ||
         std::ranges::none_of(net.layer(), multiplies);
}

// For weights that do not tell what their images were like. Theirs had class names, where the
// config has none, only if they were files in class folders.
void inspect_source(const NetParameter& net, LayerParameter& layer, const proto::Classes& classes) {
  const std::optional<proto::TrainedImages> found =
      within(place_of(layer), [&] { return inspect_images(layer); });
  if (found) *layer.mutable_transform_param()->mutable_trained() = *found;
  require(
      found || (!classes.name().empty() && net.class_name().empty()) || !takes_any_size(net, layer),
      "{}: there is no {}, and the weights do not tell the size of the images that they were "
      "trained on. Run "
      "this where that path leads to the data; convert_weights can then store the size in the "
      "weights",
      place_of(layer), source_of(layer));
}

// Leaves the net with one layer of images, in place of an Input layer if need be.
void choose_image_layer(NetParameter& net, const proto::Model& model) {
  int sources = 0;
  for (LayerParameter& layer : *net.mutable_layer()) {
    if (layer.bottom_size() > 0 || layer.type() == "Parameter") continue;
    if (const LayerParameter* trained = counterpart(layer, model.image_layer());
        trained != nullptr && !reads_images(layer)) {
      onnx::warn_if_guessed(*trained);
      const LayerParameter input = std::exchange(layer, *trained);
      layer.set_origin(input.origin());
      layer.clear_top();
      layer.add_top(input.top(0));
    }
    require(reads_images(layer) && ++sources == 1,
            "{}: predict learns how to prepare images from the net's one Data or ImageData layer; "
            "give it such a net. One that was trained on arrays takes arrays, through forward()",
            place_of(layer));
    if (layer.transform_param().trained().size().empty())
      inspect_source(net, layer, model.classes());
  }
}

// Runs a part of a net over images, and reads one blob.
class Predictor {
 public:
  Predictor(NetParameter part, std::string blob, const proto::Model& model,
            std::vector<Image> images)
      : config_(std::move(part)), blob_(std::move(blob)), images_(std::move(images)) {
    choose_image_layer(config_, model);
    set_batch_size(config_, std::min(batch_size(config_), images_.size()));
  }

  std::shared_ptr<NetCore> make_net(const std::shared_ptr<RunContext>& context) {
    const auto open = [this](const data::Decoding& decoding) {
      return images_.open(decoding, transform());
    };
    return std::make_shared<NetCore>(config_, context, DataOptions{.images = open});
  }

  std::unique_ptr<Net> load_net(const ReadSource& read, const RunOptions& options) {
    auto net =
        std::make_unique<Net>(make_net(std::make_shared<RunContext>(settled(options, config_))));
    read.load_into(*net, /*whole=*/true);
    return net;
  }

  void run(NetCore& net, const TakeEmbedding& take) const {
    WholeSet all(net, {blob_});
    std::vector<std::string> faults;
    all.run([&](const Pass& pass, int64_t first, int64_t samples) {
      const Dims& whole = pass.sizes.at(blob_);
      require(!whole.empty() && whole[0] == samples,
              "\"{}\" is {} for {} images, but predict needs a row for each", blob_,
              to_string(whole), samples);
      Dims sizes(whole.begin() + 1, whole.end());
      while (sizes.size() > 1 && sizes.back() == 1) sizes.pop_back();
      const int64_t count = product(sizes);
      const Array array = pass.results->read(net.context->stream(), pass.blobs.at(blob_));
      for (int64_t i = 0; i < samples; ++i) {
        if (const std::optional<std::string> fault = images_.fault(first + i)) {
          log_warning(faults.emplace_back(*fault) + "; skipped it");
        } else {
          take({images_.file(first + i), sizes, std::span(array.values).subspan(i * count, count)});
        }
      }
      return true;
    });
    if (faults.empty()) return;
    const std::string count = fmt::format("Skipped {} of {} files", faults.size(), images_.size());
    if (!transform().skip_damaged())
      throw SkippedImages(
          fmt::format("{}. {}{}", count, faults.size() > 1 ? "The first: " : "", faults[0]));
    log_warning(count);
  }

  void classify(NetCore& net, const proto::Classes& classes, const TakePrediction& take) const {
    std::vector<std::string> names;
    run(net, [&](const Embedding& scores) {
      require(scores.sizes.size() == 1,
              "the net's scores are {} for each image, but predict needs one for each class",
              to_string(scores.sizes));
      while (names.size() < scores.values.size())
        names.push_back(class_name(classes, std::ssize(names)));
      take({scores.file, scores.values, names});
    });
  }

 private:
  const proto::TransformationParameter& transform() const {
    return std::ranges::find_if(config_.layer(), reads_images)->transform_param();
  }

  NetParameter config_;
  std::string blob_;
  GivenImages images_;
};

ReadSource read_trained(const NetSource& source) {
  std::vector<std::string> names;
  for (const Pretrained& model : pretrained_models()) names.push_back(model.name);
  require(!source.weights.empty() || brings_weights(source.prototxt),
          "name the trained weights with -weights, or a pretrained model with -model. {}",
          suggest(source.prototxt, names, "`cortado models` lists those"));
  return ReadSource(source, Fetch::if_no_weights);
}

}  // namespace

std::vector<Image> images_in(const std::vector<std::string>& paths) {
  if (!paths.empty())
    require(std::ranges::any_of(paths, data::path_exists), "there is no file or folder {}",
            paths[0]);
  std::vector<Image> images;
  for (const std::string& path : paths) {
    std::error_code ignored;
    const std::vector<std::string> found =
        std::filesystem::is_directory(path, ignored) ? data::find_images(path) : std::vector{path};
    require(!found.empty(), "the folder {} holds no images", path);
    for (const std::string& file : found) images.push_back({file});
  }
  return images;
}

std::vector<int64_t> Prediction::top(int64_t count) const {
  return top_classes(probabilities, count);
}

void predict(const NetSource& source, const RunOptions& options, std::vector<Image> images,
             const TakePrediction& take) {
  require(!images.empty(), "name the images, or folders of them");
  const ReadSource read = read_trained(source);
  Predictor predictor(scoring_part(read.config), kProbabilities, read.model, std::move(images));
  const std::unique_ptr<Net> net = predictor.load_net(read, options);
  predictor.classify(net->core(), net->core().classes, take);
}

void predict(Net& net, std::vector<Image> images, const TakePrediction& take) {
  const proto::Model model = describe_model(net.core());
  const bool trains = net.config().state().phase() == proto::TRAIN;
  NetParameter config = trains ? model.test_net() : net.config();
  if (trains) give_trained_images(config, model.image_layer());
  Predictor predictor(scoring_part(config), kProbabilities, model, std::move(images));
  predictor.classify(*predictor.make_net(net.core().context), net.core().classes, take);
}

void embed(const NetSource& source, const RunOptions& options, const std::string& blob,
           std::vector<Image> images, const TakeEmbedding& take) {
  require(!images.empty(), "name the images, or folders of them");
  const ReadSource read = read_trained(source);
  Predictor predictor(embedding_part(read.config, blob), blob, read.model, std::move(images));
  predictor.run(predictor.load_net(read, options)->core(), take);
}

}  // namespace cortado::framework
