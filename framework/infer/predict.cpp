// Prediction runs the TEST phase up to its class scores, with its data layer pointed at the given
// images. So they are prepared by the code and settings that its tests use.
#include <algorithm>
#include <filesystem>

#include "data/files.hpp"
#include "data/images/images.hpp"
#include "framework/checkpoint/model.hpp"
#include "framework/config/net_config.hpp"
#include "framework/config/net_text.hpp"
#include "framework/infer/confusion.hpp"
#include "framework/infer/read_source.hpp"
#include "framework/infer/whole_set.hpp"
#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/net/recording/image_source.hpp"

namespace cortado::framework {
namespace {

using proto::LayerParameter;
using proto::NetParameter;

constexpr const char* kProbabilities = "predicted probabilities";

class Images : public data::Dataset {
 public:
  Images(const std::vector<Image>& images, const data::Decoding& decoding)
      : images_(images), decoding_(decoding) {}

  int64_t size() const override { return std::ssize(images_); }
  data::Record read(int64_t index) const override { return read_view(index, {}); }
  data::Record read_view(int64_t index, const data::Framing& framing) const override {
    const Image& image = images_[index];
    const std::string bytes = image.bytes.empty() ? data::read_file(image.file) : image.bytes;
    return within(image.file, [&] { return data::decode_image(bytes, decoding_, framing); });
  }
  std::string describe(int64_t index) const override { return images_[index].file; }

 private:
  const std::vector<Image>& images_;
  data::Decoding decoding_;
};

// The blob of class scores. A net that ends in neither a loss nor a softmax has them last.
std::pair<int, std::string> scores_of(const NetParameter& net) {
  const std::optional<int> layer = scoring_layer(net, /*labelled=*/false);
  if (layer) return {*layer, net.layer(*layer).bottom(0)};
  const LayerParameter& last = *net.layer().rbegin();
  require(
      last.type() == "InnerProduct",
      "{}: the net has no Softmax, SoftmaxWithLoss or Accuracy layer to tell its class scores by",
      net.origin());
  return {net.layer_size(), last.top(0)};
}

// The layers that lead to the class scores, and a softmax.
NetParameter scoring_part(const NetParameter& full) {
  const auto [end, scores] = scores_of(full);
  std::set<std::string> needed = {scores};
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
  LayerParameter& softmax = *net.add_layer();
  softmax.set_name(kProbabilities);
  softmax.set_type("Softmax");
  softmax.add_bottom(scores);
  softmax.add_top(kProbabilities);
  return net;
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

class Predictor {
 public:
  Predictor(const NetParameter& test_net, const proto::Model& model, std::vector<Image> images)
      : config_(scoring_part(test_net)), images_(std::move(images)) {
    require(!images_.empty(), "name the images, or folders of them");
    choose_image_layer(config_, model);
    set_batch_size(config_, std::min(batch_size(config_), std::ssize(images_)));
  }

  const NetParameter& config() const { return config_; }

  std::shared_ptr<NetCore> make_net(const std::shared_ptr<RunContext>& context) {
    const bool skips = std::ranges::any_of(config_.layer(), [](const LayerParameter& layer) {
      return layer.transform_param().skip_damaged();
    });
    const auto open = [this, skips](const data::Decoding& decoding) {
      if (skips) {
        std::vector<Image> readable;
        for (const int64_t i : readable_records(Images(images_, decoding)))
          readable.push_back(std::move(images_[i]));
        images_ = std::move(readable);
      }
      return std::make_unique<Images>(images_, decoding);
    };
    return std::make_shared<NetCore>(config_, context, DataOptions{.images = open});
  }

  void run(NetCore& net, const proto::Classes& classes, const TakePrediction& take) const {
    WholeSet all(net);
    const Dims sizes = all.pass().sizes.at(kProbabilities);
    const int64_t count = sizes.at(1);
    require(product(sizes) == sizes[0] * count,
            "the net's scores are {}, but predict needs one for each image and class",
            to_string(sizes));
    std::vector<std::string> names(count);
    for (int64_t label = 0; label < count; ++label) names[label] = class_name(classes, label);
    all.run([&](const Pass& pass, int64_t first, int64_t samples) {
      const Array array = pass.results->read(net.context->stream(), pass.blobs.at(kProbabilities));
      for (int64_t i = 0; i < samples; ++i)
        take({images_[first + i].file, std::span(array.values).subspan(i * count, count), names});
      return true;
    });
  }

 private:
  NetParameter config_;
  std::vector<Image> images_;
};

}  // namespace

std::vector<Image> images_in(const std::vector<std::string>& paths) {
  std::vector<Image> images;
  for (const std::string& path : paths) {
    require(data::path_exists(path), "there is no file or folder {}", path);
    const std::vector<std::string> found =
        std::filesystem::is_directory(path) ? data::find_images(path) : std::vector{path};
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
  require(!source.weights.empty(), "name the trained weights with -weights");
  const ReadSource read(source);
  Predictor predictor(read.config, read.model, std::move(images));
  Net net(predictor.make_net(std::make_shared<RunContext>(settled(options, predictor.config()))));
  read.load_into(net, /*whole=*/true);
  predictor.run(net.core(), net.core().classes, take);
}

void predict(Net& net, std::vector<Image> images, const TakePrediction& take) {
  const proto::Model model = describe_model(net.core());
  const bool trains = net.config().state().phase() == proto::TRAIN;
  NetParameter config = trains ? model.test_net() : net.config();
  if (trains) give_trained_images(config, model.image_layer());
  Predictor predictor(config, model, std::move(images));
  predictor.run(*predictor.make_net(net.core().context), net.core().classes, take);
}

}  // namespace cortado::framework
