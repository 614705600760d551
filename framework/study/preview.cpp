#include "framework/study/preview.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <span>

#include "data/feed/image_feed.hpp"
#include "data/files.hpp"
#include "data/formats/image_files.hpp"
#include "data/images/picture.hpp"
#include "data/sets/parts.hpp"
#include "framework/checkpoint/image_layers.hpp"
#include "framework/config/net_text.hpp"
#include "framework/fit/configs.hpp"
#include "framework/infer/read_source.hpp"
#include "framework/infer/seen_image.hpp"
#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/net/recording/image_source.hpp"
#include "framework/net/recording/recorder.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

class ShownBatch {
 public:
  ShownBatch(NetCore& net, int index)
      : net_(net),
        index_(index),
        layer_(net.config.layer(index)),
        state_(net.layers[index]),
        feed_(static_cast<const data::ImageFeed&>(*state_.feed)) {
    Recorder recorder(net, {});
    recorder.record_layer(index);
    Pass pass = recorder.finish();
    net.load(pass, {});
    net.context->run(*pass.routine);
    for (const std::string& top : layer_.top())
      tops_.push_back(pass.results->read(net.context->stream(), pass.blobs.at(top)));
  }

  Preview draw() const {
    constexpr int64_t kMostSamples = 36, kLeastSide = 128, kMostSide = 256;
    const Dims& sizes = tops_[0].sizes;
    const int64_t side = std::clamp(std::max(sizes[2], sizes[3]), kLeastSide, kMostSide);
    const bool masks = feed_.task() == data::Task::masks && tops_.size() > 1;
    Preview preview;
    std::vector<data::Captioned> cells;
    for (int64_t n = 0; n < std::min(sizes[0], kMostSamples); ++n) {
      const data::Record picture = data::thumbnail(seen_image(net_, index_, tops_[0], n), side);
      cells.push_back({masks ? data::overlaid(picture, mask(n)) : picture, caption(n)});
      preview.samples.push_back({feed_.describe(net_.feed_key(state_), n), cells.back().caption});
    }
    const auto& names = net_.classes.name();
    preview.picture =
        data::contact_sheet(cells, {names.begin(), masks ? names.end() : names.begin()});
    return preview;
  }

 private:
  std::span<const float> row(int top, int64_t n) const {
    const size_t count = tops_[top].values.size() / tops_[top].sizes[0];
    return std::span(tops_[top].values).subspan(n * count, count);
  }

  data::Record mask(int64_t n) const {
    std::string labels;
    for (const float label : row(1, n)) labels += static_cast<char>(static_cast<int>(label));
    data::Record record{.sizes = {1, tops_[1].sizes[1], tops_[1].sizes[2]}};
    record.own(std::move(labels));
    return record;
  }

  std::string name(float label, float share = 1) const {
    const std::string text =
        label < 0 ? fmt::format("{:g}", label) : class_name(net_.classes, std::lround(label));
    return share < 1 ? fmt::format("{} {:.0f}%", text, 100 * share) : text;
  }

  std::string caption(int64_t n) const {
    if (tops_.size() == 1 || !layer_.image_data_param().file().empty()) return "";
    const std::span<const float> values = row(1, n);
    std::vector<std::string> parts;
    if (feed_.task() == data::Task::classes) {
      const float share = tops_.size() == 3 && row(2, n)[0] != values[0] ? row(2, n)[1] : 0;
      parts = {name(values[0], 1 - share)};
      if (share > 0) parts.push_back(name(row(2, n)[0], share));
    } else if (feed_.task() == data::Task::masks) {
      for (const float label : std::set(values.begin(), values.end())) {
        if (label != data::kIgnoredLabel) parts.push_back(name(label));
      }
    } else {
      for (size_t k = 0; k < values.size(); ++k) {
        if (feed_.task() == data::Task::numbers) {
          parts.push_back(fmt::format("{} {:g}", name(k), values[k]));
        } else if (values[k] > 0) {
          parts.push_back(name(k, values[k]));
        }
      }
    }
    return join(parts);
  }

  const NetCore& net_;
  const int index_;
  const proto::LayerParameter& layer_;
  const LayerState& state_;
  const data::ImageFeed& feed_;
  std::vector<Array> tops_;
};

int first_image_layer(const proto::NetParameter& net) {
  const auto& layers = net.layer();
  const auto layer = std::ranges::find_if(layers, reads_images);
  require(layer != layers.end(), "{}: the net has no Data or ImageData layer to show the images of",
          net.origin());
  return static_cast<int>(layer - layers.begin());
}

Preview first_batch(NetCore& net) { return ShownBatch(net, first_image_layer(net.config)).draw(); }

constexpr const char* kPlainImages = R"(layer {
  name: "data" type: "Data" top: "data" top: "label" data_param { batch_size: 36 shuffle: true }
  transform_param { resize: 224 crop_size: 224 skip_damaged: true }
})";

// Why this folder or list gives no labelled image. Empty if it does, or is neither.
std::string lack_of_labels(const std::string& source) {
  if (!data::is_image_folder(source) && !(data::has_list_name(source) && data::path_exists(source)))
    return "";
  try {
    const data::LabelledFiles found = data::find_labelled_images(source);
    return found.files.size() > found.damaged.size() ? "" : "no image has one";
  } catch (const Error& error) {
    return error.what();
  }
}

// The net's first layer of images alone, on the files that `source` holds.
proto::NetParameter unlabelled_net(const proto::NetParameter& config, const std::string& source) {
  proto::NetParameter net;
  *net.mutable_state() = config.state();
  proto::LayerParameter& layer = *net.add_layer() = config.layer(first_image_layer(config));
  proto::ImageDataParameter& listed = *layer.mutable_image_data_param();
  if (layer.type() == "Data") {
    listed.set_batch_size(layer.data_param().batch_size());
    listed.set_is_color(!layer.transform_param().force_gray());
    listed.set_shuffle(config.state().phase() == proto::TRAIN);
  }
  layer.set_type("ImageData");
  layer.clear_source_param();
  listed.clear_source();
  listed.clear_root_folder();
  listed.clear_file();
  for (const Image& image : images_in({source})) listed.add_file(image.file);
  return net;
}

Preview preview_source(const proto::NetParameter& config, const std::string& source,
                       const RunOptions& options) {
  std::string lack;
  try {
    return first_batch(make_net(config, options, {.source = source})->core());
  } catch (const Error&) {
    lack = lack_of_labels(source);
    if (lack.empty()) throw;
  }
  const auto net = make_net(unlabelled_net(config, source), options);
  log_info("No labels are shown: " + lack);
  return first_batch(net->core());
}

Preview preview_net(const PreviewSettings& settings, proto::Phase phase,
                    const RunOptions& options) {
  NetSource net = net_source(settings.model, "", phase, settings.run);
  if (settings.model.empty()) {
    net.prototxt = "preview";
    net.text = kPlainImages;
  }
  const ReadSource source(net);
  const auto part_of = phase == proto::TRAIN ? data::source_to_train_on : data::source_to_score;
  try {
    return preview_source(source.config, part_of(settings.data), settled(options, source.config));
  } catch (const Error& error) {
    // The user has no such config to look into.
    const std::string message = error.what(), place = place_of(source.config.layer(0)) + ": ";
    if (!settings.model.empty() || !message.starts_with(place)) throw;
    throw Error(message.substr(place.size()), error.kind());
  }
}

Preview preview_solver(const std::string& solver, const RunSettings& settings, proto::Phase phase,
                       const RunOptions& options) {
  SolverConfig config = solver_config(solver, settings);
  const auto net = make_net(config.train_net, settled(options, config.train_net, config.settings));
  if (phase == proto::TRAIN) return first_batch(net->core());
  // A test net goes by what its training net has read.
  require(!config.test_nets.empty(), "{} has no test net; leave out -phase", solver);
  give_trained_images(config.test_nets[0], image_layers(net->core()));
  NetCore test(config.test_nets[0], net->core().context);
  line_up_classes(test, net->core().classes, "the training net");
  return first_batch(test);
}

}  // namespace

Preview preview_batch(const PreviewSettings& settings) {
  require(!(settings.data + settings.model + settings.solver).empty(),
          "name a folder or list of images, a net with -model, or a -solver");
  RunOptions options = run_options(settings.run);
  options.precision = Precision::fp32;
  const proto::Phase phase = settings.phase == "TRAIN" ? proto::TRAIN : proto::TEST;
  const std::string of_fit = std::filesystem::path(settings.data) / kFitSolver;
  const bool is_run = !settings.data.empty() && settings.model.empty() && data::path_exists(of_fit);
  if (settings.solver.empty() && !is_run) return preview_net(settings, phase, options);
  return preview_solver(is_run ? settings.data : settings.solver, settings.run, phase, options);
}

}  // namespace cortado::framework
