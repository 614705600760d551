// cortado predict. The net's TEST phase runs with its data layer pointed at the given files, so
// they are prepared by the code and settings that its tests use.
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "apps/cortado/classes.hpp"
#include "apps/cortado/setup.hpp"
#include "apps/cortado/trained_weights.hpp"
#include "data/files.hpp"
#include "data/images/images.hpp"
#include "framework/log.hpp"
#include "framework/weights.hpp"
#include "framework/infer/whole_set.hpp"

namespace cortado::app {

using namespace framework;

namespace {

const std::string kProbabilities = "predicted probabilities";

std::vector<std::string> files_of(const std::vector<std::string>& paths) {
  require(!paths.empty(), "name the images, or folders of them");
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    require(data::path_exists(path), "there is no file or folder {}", path);
    const std::vector<std::string> found =
        std::filesystem::is_directory(path) ? data::find_images(path) : std::vector{path};
    require(!found.empty(), "the folder {} holds no images", path);
    files.insert(files.end(), found.begin(), found.end());
  }
  return files;
}

// How files must be decoded to look like a Data layer's records. A database was made at one size,
// which its first record tells, or else the mean image.
data::Decoding decoding_like(const proto::LayerParameter& layer) {
  using Settings = proto::DataParameter;
  const Settings& settings = layer.data_param();
  const proto::TransformationParameter& transform = layer.transform_param();
  const std::string& source = settings.source();
  const bool idx = settings.backend() == Settings::IDX;
  Dims sizes = {idx || transform.force_gray() ? 1 : 3, 0, 0};
  if (settings.backend() == Settings::CIFAR10) {
    sizes = {3, 32, 32};
  } else if (transform.has_mean_file()) {
    const Dims mean = read_blob_file(transform.mean_file()).sizes;
    if (mean.size() >= 3) sizes = {mean.end() - 3, mean.end()};
  } else if (idx && (data::path_exists(source) || data::path_exists(source + ".gz"))) {
    sizes = data::open_idx(source, "")->read(0).sizes;
  } else if (!idx && data::path_exists(source) && !data::is_image_folder(source)) {
    const int channels = transform.force_color() ? 3 : transform.force_gray();
    sizes = data::open_datums(source, {.channels = channels})->read(0).sizes;
  }
  require(sizes[0] == 1 || sizes[0] == 3, "{}: its records have {} channels, unlike image files",
          place_of(layer), sizes[0]);
  if (transform.resize() > 0 || transform.min_area() > 0) sizes[1] = sizes[2] = 0;
  return {static_cast<int>(sizes[0]), sizes[1], sizes[2]};
}

// Turns a Data or ImageData layer into one that reads the files, in order. Drops the damaged ones
// from `files` if the layer skips such.
void read_files_instead(proto::LayerParameter& layer, std::vector<std::string>& files) {
  proto::TransformationParameter& transform = *layer.mutable_transform_param();
  const proto::ImageDataParameter listed = layer.image_data_param();
  const bool database = layer.type() == "Data";
  const data::Decoding decoding =
      database ? decoding_like(layer)
               : data::Decoding{listed.is_color() ? 3 : 1, listed.new_height(), listed.new_width()};
  const int64_t batch = database ? layer.data_param().batch_size() : listed.batch_size();
  if (layer.data_param().backend() == proto::DataParameter::CIFAR10) transform.set_rgb(true);
  if (transform.skip_damaged()) {
    const size_t all = files.size();
    const size_t skipped = std::erase_if(files, [](const std::string& file) {
      try {
        within(file, [&] { data::decode_image(data::read_file(file), {}); });
        return false;
      } catch (const Error& error) {
        log_warning(error.what());
        return true;
      }
    });
    if (skipped > 0) log_warning(fmt::format("Skipped {} of {} files", skipped, all));
    require(!files.empty(), "none of the files can be read");
  }
  transform.clear_skip_damaged();
  transform.clear_mirror();

  layer.set_type("ImageData");
  layer.clear_data_param();
  layer.clear_image_data_param();
  proto::ImageDataParameter& settings = *layer.mutable_image_data_param();
  settings.set_batch_size(std::min(batch, std::ssize(files)));
  settings.set_is_color(decoding.channels == 3);
  settings.set_new_height(decoding.height);
  settings.set_new_width(decoding.width);
  for (const std::string& file : files) settings.add_file(file);
}

// The layers that lead to the class scores, and a softmax.
proto::NetParameter predicting_net(const proto::NetParameter& full,
                                   std::vector<std::string>& files) {
  const int last = scoring_layer(full, /*labelled=*/false);
  const std::string& scores = full.layer(last).bottom(0);
  std::set<std::string> needed = {scores};
  std::vector<int> kept;
  for (int i = last - 1; i >= 0; --i) {
    const proto::LayerParameter& layer = full.layer(i);
    if (std::none_of(layer.top().begin(), layer.top().end(),
                     [&](const std::string& top) { return needed.contains(top); })) {
      continue;
    }
    needed.insert(layer.bottom().begin(), layer.bottom().end());
    kept.insert(kept.begin(), i);
  }

  proto::NetParameter net = full;
  net.clear_layer();
  int sources = 0;
  for (const int i : kept) {
    proto::LayerParameter& layer = *net.add_layer() = full.layer(i);
    if (layer.bottom_size() > 0 || layer.type() == "Parameter") continue;
    require((layer.type() == "Data" || layer.type() == "ImageData") && ++sources == 1,
            "{}: predict learns how to prepare images from the net's one Data or ImageData layer; "
            "give it the net that was trained",
            place_of(layer));
    read_files_instead(layer, files);
  }
  proto::LayerParameter& softmax = *net.add_layer();
  softmax.set_name(kProbabilities);
  softmax.set_type("Softmax");
  softmax.add_bottom(scores);
  softmax.add_top(kProbabilities);
  return net;
}

class Printer {
 public:
  Printer(const PredictFlags& flags, std::vector<std::string> names)
      : flags_(flags), names_(std::move(names)) {}

  void print(const std::string& file, const float* probabilities, int64_t classes) {
    const std::vector<int64_t> labels = top_classes(probabilities, classes, flags_.top);
    std::string text;
    if (flags_.format == "json") {
      nlohmann::ordered_json entry = {{"file", file}};
      for (const int64_t label : labels) {
        entry["classes"].push_back({{"name", class_name(names_, label)},
                                    {"label", label},
                                    {"probability", probabilities[label]}});
      }
      text = (first_ ? "{\"version\":1,\"predictions\":[\n" : ",\n") +
             entry.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    } else if (flags_.format == "csv") {
      if (first_) text = "file,rank,name,label,probability\n";
      for (size_t i = 0; i < labels.size(); ++i) {
        text += fmt::format("{},{},{},{},{}\n", csv_field(file), i + 1,
                            csv_field(class_name(names_, labels[i])), labels[i],
                            probabilities[labels[i]]);
      }
    } else {
      text = file + "\n";
      for (const int64_t label : labels) {
        text += fmt::format("  {:.4f}  {}\n", probabilities[label], class_name(names_, label));
      }
    }
    first_ = false;
    std::fputs(text.c_str(), stdout);
  }

  void finish() const {
    if (flags_.format == "json") std::fputs("\n]}\n", stdout);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      fail("cannot write the predictions: {}", std::strerror(errno));
    }
  }

 private:
  const PredictFlags& flags_;
  std::vector<std::string> names_;
  bool first_ = true;
};

}  // namespace

void predict(const PredictFlags& flags) {
  const proto::NetParameter full = read_model(flags.model, proto::TEST, flags.run);
  const std::vector<std::string> weights = split_commas(flags.weights);
  require(!weights.empty(), "name the trained weights with -weights");
  std::vector<std::string> files = files_of(flags.paths);
  proto::NetParameter config = predicting_net(full, files);
  adopt_class_names(config, weights);

  Net net(config, std::make_shared<Runtime>(run_options(flags.run, config)));
  WholeSet all(net);
  const Dims sizes = all.pass().sizes.at(kProbabilities);
  const int64_t classes = sizes[1];
  require(product(sizes) == sizes[0] * classes,
          "the net's scores are {}, but predict needs one for each image and class",
          to_string(sizes));
  net.runtime().prepare();
  load_trained_weights(net, flags.weights, full);

  Printer printer(flags, net.class_names());
  const bool shares_terminal = isatty(STDOUT_FILENO) != 0;
  all.run([&](const Pass& pass, int64_t first, int64_t samples) {
    const Array array = pass.results->read(net.runtime().stream(), pass.blobs.at(kProbabilities));
    if (shares_terminal) set_status_line("");
    for (int64_t i = 0; i < samples; ++i) {
      printer.print(files[first + i], &array.values[i * classes], classes);
    }
    return true;
  });
  printer.finish();
}

}  // namespace cortado::app
