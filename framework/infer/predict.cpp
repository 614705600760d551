// Prediction runs the TEST phase up to its scores or another blob, with its data layer
// pointed at the given images. So they are prepared by the code and settings that its tests use.
#include <algorithm>
#include <filesystem>

#include "data/files.hpp"
#include "data/formats/image_files.hpp"
#include "framework/checkpoint/image_layers.hpp"
#include "framework/checkpoint/model.hpp"
#include "framework/config/net_config.hpp"
#include "framework/config/net_text.hpp"
#include "framework/config/wiring.hpp"
#include "framework/infer/given_images.hpp"
#include "framework/infer/head.hpp"
#include "framework/infer/mirrored.hpp"
#include "framework/infer/read_source.hpp"
#include "framework/infer/tiles.hpp"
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

constexpr const char* kAnswers = "predicted answers";

// The layers that lead to the scores, and one that turns them into answers.
NetParameter answering_part(const NetParameter& full, const Head& head) {
  NetParameter net = part_leading_to(full, head.end, head.scores);
  LayerParameter& last = *net.add_layer();
  last.set_name(kAnswers);
  last.set_type(head.kind == Head::softmax   ? "Softmax"
                : head.kind == Head::sigmoid ? "Sigmoid"
                                             : "Split");
  last.add_bottom(head.scores);
  last.add_top(kAnswers);
  return net;
}

// The chances of two classes, from those of the second.
std::vector<float> with_complement(std::span<const float> chances) {
  std::vector<float> both(chances.size());
  std::ranges::transform(chances, both.begin(), [](float chance) { return 1 - chance; });
  both.insert(both.end(), chances.begin(), chances.end());
  return both;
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
  using NetMaker = std::function<Net&()>;

  Predictor(NetParameter part, std::string blob, const proto::Model& model,
            std::vector<Image> images)
      : config_(std::move(part)), blob_(std::move(blob)), images_(std::move(images)) {
    choose_image_layer(config_, model);
  }

  void add_mirror() { add_mirrored_views(config_, /*before_last=*/true); }

  // Its parameters are the context's.
  Net& make_net(const std::shared_ptr<RunContext>& context) {
    const auto open = [this](const data::Decoding& decoding) {
      return tiled_ ? tiles_.open(decoding, transform()) : images_.open(decoding, transform());
    };
    NetParameter config = config_;
    if (!tiled_) set_batch_size(config, std::min(batch_size(config), images_.size()));
    net_.reset();
    net_ = std::make_unique<Net>(
        std::make_shared<NetCore>(config, context, DataOptions{.images = open}));
    return *net_;
  }

  Net& load_net(const ReadSource& read, const RunOptions& options) {
    Net& net = make_net(std::make_shared<RunContext>(settled(options, config_)));
    read.load_into(net, /*whole=*/true);
    return net;
  }

  void embed(NetCore& net, const TakeEmbedding& take) const {
    run(net, [&](int64_t index, Dims sizes, std::span<const float> values) {
      while (sizes.size() > 1 && sizes.back() == 1) sizes.pop_back();
      if (!images_.fault(index)) take({images_.file(index), sizes, values});
    });
  }

  // `known` are the classes that the weights tell of. `make` calls make_net(), and gives the net
  // its parameters and classes.
  void answer(const Head& head, const proto::Classes& known, const NetMaker& make,
              const TakePrediction& take) {
    tiled_ = known.task() == proto::SourceParameter::MASKS;
    NetCore* net = &make().core();
    const Dims sizes = net->first_sizes.at(blob_);
    const std::optional<data::Task> task = head.task(sizes, net->classes);
    const bool masks = task == data::Task::masks;
    require(task && (masks || sizes.size() < 2 || product(sizes) == sizes[0] * sizes[1]),
            "the net's scores are {}, but predict needs one for each class, tag or number, or a "
            "map for each class; -embed writes any blob",
            to_string(sizes));
    if (std::exchange(tiled_, masks) != masks) net = &make().core();

    const bool binary = head.kind == Head::sigmoid && task != data::Task::tags;
    std::vector<std::string> names(binary ? 2 : sizes.size() < 2 ? 1 : sizes[1]);
    for (int64_t label = 0; label < std::ssize(names); ++label)
      names[label] = class_name(net->classes, label);
    require(!masks || names.size() <= UINT8_MAX + 1,
            "a mask holds up to 256 classes, but the net has {}", names.size());
    std::vector<uint8_t> mask;
    run(*net, [&](int64_t index, Dims own, std::span<const float> values) {
      const std::vector<float> both = binary ? with_complement(values) : std::vector<float>();
      if (binary) values = both;
      if (masks) {
        own[0] = std::ssize(names);
        return add_tile(index, own, values, mask, names, take);
      }
      Prediction found{images_.file(index), values, names, to_proto(*task)};
      if (task == data::Task::numbers) std::swap(found.numbers, found.probabilities);
      if (!images_.fault(index)) take(found);
    });
  }

 private:
  // Hears of each sample's number, and its part of the blob.
  using TakeRow = std::function<void(int64_t, const Dims&, std::span<const float>)>;

  const proto::TransformationParameter& transform() const {
    return std::ranges::find_if(config_.layer(), reads_images)->transform_param();
  }

  void run(NetCore& net, const TakeRow& take) const {
    WholeSet(net, {blob_}).run([&](const Pass& pass, int64_t first, int64_t samples) {
      const Dims& whole = pass.sizes.at(blob_);
      require(!whole.empty() && whole[0] == samples,
              "\"{}\" is {} for {} images, but predict needs a row for each", blob_,
              to_string(whole), samples);
      const Dims sizes(whole.begin() + 1, whole.end());
      const int64_t count = product(sizes);
      const Array array = pass.results->read(net.context->stream(), pass.blobs.at(blob_));
      for (int64_t i = 0; i < samples; ++i)
        take(first + i, sizes, std::span(array.values).subspan(i * count, count));
      return true;
    });
    std::vector<std::string> faults;
    for (int64_t i = 0; i < images_.size(); ++i) {
      if (const std::optional<std::string> fault = images_.fault(i))
        log_warning(faults.emplace_back(*fault) + "; skipped it");
    }
    if (faults.empty()) return;
    const std::string count = fmt::format("Skipped {} of {} files", faults.size(), images_.size());
    if (!transform().skip_damaged())
      throw SkippedImages(
          fmt::format("{}. {}{}", count, faults.size() > 1 ? "The first: " : "", faults[0]));
    log_warning(count);
  }

  // Hands the mask over after its image's last tile.
  void add_tile(int64_t index, const Dims& sizes, std::span<const float> probabilities,
                std::vector<uint8_t>& mask, const std::vector<std::string>& names,
                const TakePrediction& take) const {
    const std::vector<Tiles::Tile>& tiles = tiles_.all();
    const int64_t image = tiles[index].image;
    if (images_.fault(image)) return;
    const Dims& size = tiles_.size_of(image);
    mask.resize(product(size));
    tiles_.paint(tiles[index], sizes, probabilities, mask);
    if (index + 1 < std::ssize(tiles) && tiles[index + 1].image == image) return;
    std::vector<double> counts(names.size());
    for (const uint8_t label : mask) ++counts[label];
    std::vector<float> shares(counts.size());
    std::ranges::transform(counts, shares.begin(),
                           [&](double count) { return count / mask.size(); });
    take({images_.file(image),
          shares,
          names,
          proto::SourceParameter::MASKS,
          {},
          mask,
          size[0],
          size[1]});
  }

  NetParameter config_;
  std::string blob_;
  GivenImages images_;
  Tiles tiles_{images_};
  bool tiled_ = false;
  std::unique_ptr<Net> net_;  // last, since its threads read the images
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
  // Among images, as a shell's * gives it, a list is one more file that is no image.
  const bool lists = std::ranges::all_of(paths, data::has_list_name);
  std::vector<Image> images;
  for (const std::string& path : paths) {
    require(weights_meant_by(path) == path, "{} is the folder of a fit; name it with -weights",
            path);
    std::error_code ignored;
    const std::vector<std::string> found = std::filesystem::is_directory(path, ignored)
                                               ? data::find_images(path)
                                           : lists ? data::listed_images(path)
                                                   : std::vector{path};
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
  const Head head = answering_head(read.config, read.model.classes());
  Predictor predictor(answering_part(read.config, head), kAnswers, read.model, std::move(images));
  if (source.mirror) predictor.add_mirror();
  predictor.answer(
      head, read.model.classes(), [&]() -> Net& { return predictor.load_net(read, options); },
      take);
}

void predict(Net& net, std::vector<Image> images, const TakePrediction& take) {
  const proto::Model model = describe_model(net.core());
  const bool trains = net.config().state().phase() == proto::TRAIN;
  NetParameter config = trains ? model.test_net() : net.config();
  if (trains) give_trained_images(config, model.image_layer());
  const Head head = answering_head(config, net.core().classes);
  Predictor predictor(answering_part(config, head), kAnswers, model, std::move(images));
  const auto make = [&]() -> Net& {
    Net& made = predictor.make_net(net.core().context);
    made.core().classes = net.core().classes;
    return made;
  };
  predictor.answer(head, net.core().classes, make, take);
}

void embed(const NetSource& source, const RunOptions& options, const std::string& blob,
           std::vector<Image> images, const TakeEmbedding& take) {
  require(!images.empty(), "name the images, or folders of them");
  const ReadSource read = read_trained(source);
  Predictor predictor(embedding_part(read.config, blob), blob, read.model, std::move(images));
  predictor.embed(predictor.load_net(read, options).core(), take);
}

}  // namespace cortado::framework
