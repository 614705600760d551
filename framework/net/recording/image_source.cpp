#include "framework/net/recording/image_source.hpp"

#include <algorithm>
#include <filesystem>

#include "data/feed/image_feed.hpp"
#include "data/files.hpp"
#include "data/formats/image_files.hpp"
#include "data/images/copies.hpp"
#include "data/parallel.hpp"
#include "data/sets/split.hpp"
#include "framework/checkpoint/blobs.hpp"
#include "framework/config/text.hpp"
#include "framework/net/classes.hpp"
#include "framework/net/recording/held_out.hpp"

namespace cortado::framework {
namespace {

using Backend = proto::DataParameter;
using Layer = proto::LayerParameter;
using proto::TrainedImages;

bool is_listed(const Layer& layer) { return layer.type() == "ImageData"; }

bool has_backend(const Layer& layer, Backend::DB backend) {
  return !is_listed(layer) && layer.data_param().backend() == backend;
}

bool exists(const std::string& source) {
  return data::path_exists(source) || data::path_exists(source + ".gz");
}

// Whether the layer's own source holds image files, rather than records.
bool holds_files(const Layer& layer) {
  return is_listed(layer) ||
         (!has_backend(layer, Backend::IDX) && !has_backend(layer, Backend::CIFAR10) &&
          (data::has_list_name(source_of(layer)) || data::is_image_folder(source_of(layer))));
}

// Whether each image is scaled to suit the crop, so that its own size does not matter.
bool resamples(const Layer& layer) {
  return layer.transform_param().resize() > 0 || layer.transform_param().min_area() > 0;
}

// Whether the net sees all of each image, or the layer lines a mean or a border up with it.
bool needs_one_size(const Layer& layer) {
  const proto::TransformationParameter& transform = layer.transform_param();
  return transform.crop_size() == 0 || transform.has_mean_file() || transform.pad() > 0;
}

// As the config has it. No channels means that it does not say.
data::Decoding configured_decoding(const Layer& layer) {
  const proto::ImageDataParameter& listed = layer.image_data_param();
  if (is_listed(layer))
    return {listed.is_color() ? 3 : 1, listed.new_height(), listed.new_width(), listed.antialias()};
  const bool colour =
      layer.transform_param().force_color() || layer.data_param().force_encoded_color();
  return {colour ? 3 : static_cast<int>(layer.transform_param().force_gray())};
}

// The config comes first. Outside training, so does what training found in its own source.
data::Labelling labelling_of(const DataLayer& f, const Layer& layer, const TrainedImages& known) {
  const proto::SourceParameter& given = layer.source_param();
  const TrainedImages trained = f.training() ? TrainedImages() : known;
  const auto& targets =
      trained.target_name().empty() ? f.net().class_name() : trained.target_name();
  data::Labelling labelling{.columns = {given.column().begin(), given.column().end()},
                            .targets = {targets.begin(), targets.end()}};
  if (trained.has_task()) labelling.task = from_proto(trained.task());
  if (given.has_task()) labelling.task = from_proto(given.task());
  if (trained.has_ignore_value()) labelling.ignored_value = trained.ignore_value();
  if (given.has_ignore_value()) labelling.ignored_value = given.ignore_value();
  if (!layer.image_data_param().root_folder().empty())
    labelling.root = layer.image_data_param().root_folder();
  // A share is held out of training's rows.
  const bool trains =
      f.training() || (f.options().source.empty() && reads_a_share(f.config(), false));
  labelling.part = given.has_part() ? static_cast<data::ListPart>(given.part())
                   : trains         ? data::ListPart::training
                                    : data::ListPart::validation;
  labelling.numbers_are_names = given.numbers_are_names();
  return labelling;
}

std::unique_ptr<data::Dataset> open_records(const Layer& layer) {
  const std::string source = source_of(layer);
  require(layer.source_param().task() == proto::SourceParameter::CLASSES,
          "a database holds one class for each image; other tasks read a list or a folder");
  if (has_backend(layer, Backend::IDX))
    return data::open_idx(source, layer.data_param().label_source());
  if (has_backend(layer, Backend::CIFAR10)) return data::open_cifar10(source);
  return data::open_datums(source, configured_decoding(layer));
}

// Notes in `known` what they are labelled with.
std::unique_ptr<data::Dataset> open_files(const DataLayer& f, const Layer& layer,
                                          const data::Decoding& decoding, TrainedImages& known) {
  data::LabelledFiles found;
  for (const std::string& file : layer.image_data_param().file())
    found.files.push_back({layer.image_data_param().root_folder() + file});
  if (found.files.empty())
    found = data::find_labelled_images(source_of(layer), labelling_of(f, layer, known));
  const proto::SourceParameter::Part part = layer.source_param().part();
  require(found.parted || part == proto::SourceParameter::ALL,
          "{} is no list with a column of parts, so it has no part {}; name a source that holds "
          "just those images",
          source_of(layer), proto::SourceParameter::Part_Name(part));
  if (found.parted)
    log_info(fmt::format("Reading {} images of {}, by its column of parts", found.files.size(),
                         source_of(layer)));
  for (const std::string& damage : found.damaged) {
    if (!layer.transform_param().skip_damaged()) {
      found.faults.push_back(damage + data::kCureForDamage);
    } else if (found.task == data::Task::masks) {
      log_warning(damage + "; skipped it");  // the others are still in the set
    }
  }
  known.set_task(to_proto(found.task));
  known.clear_target_name();
  if (found.task == data::Task::tags || found.task == data::Task::numbers)
    known.mutable_target_name()->Add(found.class_names.begin(), found.class_names.end());
  if (found.task == data::Task::masks) known.set_ignore_value(found.ignored_value);
  return data::open_images(std::move(found), decoding);
}

// Under a memory limit the copies' share of it is set aside, if any photo seems to need it.
void keep_copies(const DataLayer& f, const data::Sampling& sampling, data::Dataset& images) {
  constexpr size_t kTrainingShare = 8, kTestShare = 32;
  const size_t limit = f.context().options().memory_limit;
  const size_t memory = data::usable_memory() / f.context().ranks().count();
  const size_t bytes =
      std::min(memory, limit > 0 ? limit : memory) / (f.training() ? kTrainingShare : kTestShare);
  const auto copies = std::make_shared<data::Copies>(data::Views{
      sampling.crop, sampling.resize, sampling.min_area, sampling.random_crop, sampling.bicubic});
  const bool needed = images.keep_copies(copies);
  if (limit > 0 && !needed) return;
  if (limit > 0) f.context().reserve(bytes);
  copies->allow_memory(bytes);
}

// The channels, and the height and width if `samples` records from all over the set agree on them.
// Damaged records are left for the feed to tell of.
TrainedImages sample_sizes(const data::Dataset& images, int64_t samples) {
  constexpr int64_t kTries = 64;
  const int64_t tries = std::min(kTries, images.size());
  Dims sizes;
  for (int64_t i = 0; i < tries && samples > 0; ++i) {
    try {
      const Dims own = images.read(i * images.size() / tries).sizes;
      if (sizes.empty()) sizes = own;
      if (sizes != own) sizes[1] = sizes[2] = 0;
      --samples;
    } catch (const Error&) {
      continue;
    }
  }
  TrainedImages found;
  found.mutable_size()->Add(sizes.begin(), sizes.end());
  return found;
}

TrainedImages inspect(const Layer& layer, const data::Dataset& images, bool files) {
  const bool size_matters = !resamples(layer) && (!files || needs_one_size(layer));
  TrainedImages found = sample_sizes(images, size_matters && !files ? INT64_MAX : 1);
  for (int axis = 1; axis < found.size_size() && !size_matters; ++axis) found.set_size(axis, 0);
  if (!files) found.set_from_database(true);
  return found;
}

bool has_size(const TrainedImages& images) { return images.size_size() == 3 && images.size(1) > 0; }

data::Decoding file_decoding(const DataLayer& f, const TrainedImages& trained) {
  const Layer& layer = f.config();
  data::Decoding decoding = configured_decoding(layer);
  const bool known = trained.size_size() == 3 && !f.training();
  if (decoding.channels == 0) decoding.channels = known ? static_cast<int>(trained.size(0)) : 3;
  require(decoding.channels == 1 || decoding.channels == 3,
          "the net was trained on records of {} channels, which image files do not have",
          decoding.channels);
  // A second layer of images may read masks, whose values must not be blended.
  const bool alone = std::ranges::count_if(f.net().layer(), reads_images) == 1;
  if (known && has_size(trained) && alone && decoding.height == 0 && !resamples(layer) &&
      (trained.from_database() || needs_one_size(layer))) {
    decoding.height = trained.size(1);
    decoding.width = trained.size(2);
    log_info(fmt::format("Images of another size are scaled to {}x{}, as the net was trained on",
                         decoding.height, decoding.width));
  }
  return decoding;
}

// What is known with no source: from the weights, the format, the mean image or the config.
TrainedImages known_without_source(const Layer& layer, TrainedImages known) {
  if (known.size_size() == 3) return known;
  const data::Decoding decoding = configured_decoding(layer);
  Dims sizes = known.has_mean_image() ? to_array(known.mean_image()).sizes : Dims();
  if (has_backend(layer, Backend::CIFAR10)) sizes = {3, 32, 32};
  if (decoding.height > 0) sizes = {decoding.channels, decoding.height, decoding.width};
  if (sizes.size() >= 3) known.mutable_size()->Add(sizes.end() - 3, sizes.end());
  if (has_backend(layer, Backend::CIFAR10)) known.set_from_database(true);
  return known;
}

Dims stand_in_sizes(const Layer& layer, const TrainedImages& known) {
  const proto::TransformationParameter& transform = layer.transform_param();
  const bool idx = has_backend(layer, Backend::IDX);
  Dims sizes = {idx || configured_decoding(layer).channels == 1 ? 1 : 3, idx ? 28 : 32,
                idx ? 28 : 32};
  if (transform.mean_value_size() > 1) sizes[0] = transform.mean_value_size();
  if (known.size_size() == 3) sizes[0] = known.size(0);
  if (has_size(known)) sizes = {known.size().begin(), known.size().end()};
  if (transform.crop_size() > 0 && !known.has_mean_image())
    sizes[1] = sizes[2] = transform.crop_size();
  return sizes;
}

std::unique_ptr<data::Dataset> stand_in(DataLayer& f, data::Sampling& sampling) {
  LayerState& state = f.state();
  const Dims sizes = stand_in_sizes(f.config(), state.images);
  const std::string source = source_of(f.config());
  if (state.missing.empty())
    f.warn(fmt::format("there is no {}; random {} images stand in", source, to_string(sizes)));
  if (!has_size(state.images) && sampling.crop == 0) {
    state.guess = fmt::format(
        "The data is missing: there is no {}, and {} is only a guess at the size of its images. "
        "Make the data first",
        source, to_string(sizes));
  }
  sampling.resize = 0;  // they have the crop's size already
  sampling.min_area = 0;
  const data::Labelling labelling = labelling_of(f, f.config(), state.images);
  const data::Task task = labelling.task.value_or(from_proto(state.images.task()));
  const size_t columns =
      labelling.targets.empty() ? labelling.columns.size() : labelling.targets.size();
  return data::stand_in_images(sizes, task, std::max<int64_t>(static_cast<int64_t>(columns), 1));
}

// The weights' copy of the mean image comes before the file.
TrainedImages with_mean(const Layer& layer, bool may_lack) {
  const proto::TransformationParameter& transform = layer.transform_param();
  TrainedImages known = transform.trained();
  if (transform.has_mean_file() && !known.has_mean_image() &&
      (!may_lack || data::path_exists(transform.mean_file()))) {
    to_blob(read_blob_file(transform.mean_file()), *known.mutable_mean_image());
  }
  return known;
}

// Files are decoded with blue first, and CIFAR-10's records have red first.
void choose_colours(const Layer& layer, bool own_source, data::Sampling& sampling) {
  const bool cifar = has_backend(layer, Backend::CIFAR10);
  sampling.augmentation.rgb = layer.transform_param().rgb() || cifar;
  sampling.swap_red_blue = sampling.augmentation.rgb && !(cifar && own_source);
}

// What to add to an error about a source that is not there, if variables name it.
std::string cure_by_variables(const proto::NetParameter& net, const std::string& source) {
  std::string flags;
  for (const auto& variable : net.recipe().variable()) {
    const std::vector<Entry> entries = parse_entries(variable.text(), net.origin());
    if (!entries.empty() && entries[0].value == source)
      flags += fmt::format(" -set {}=PATH", variable.name());
  }
  return flags.empty() ? "" : ". If the data lies elsewhere, name it with" + flags;
}

// `source` in place of the layer's own: class folders, a database or a list.
Layer with_source(Layer layer, const std::string& source) {
  require(data::path_exists(source), "there is no file or folder {}", source);
  layer.set_type(std::filesystem::is_directory(source) ? "Data" : "ImageData");
  layer.mutable_data_param()->set_backend(Backend::LMDB);
  layer.mutable_data_param()->set_source(source);
  layer.mutable_image_data_param()->clear_file();
  layer.mutable_image_data_param()->set_source(source);
  return layer;
}

}  // namespace

bool reads_images(const Layer& layer) { return layer.type() == "Data" || is_listed(layer); }

std::string source_of(const Layer& layer) {
  const proto::ImageDataParameter& listed = layer.image_data_param();
  if (is_listed(layer))
    return listed.file().empty() ? listed.source() : listed.root_folder() + listed.file(0);
  return layer.type() == "Data" ? layer.data_param().source() : layer.audio_data_param().source();
}

std::unique_ptr<data::Dataset> open_image_source(DataLayer& f, data::Sampling& sampling) {
  const DataOptions& options = f.options();
  const bool own_source = !options.images && options.source.empty();
  const bool shares = own_source && reads_a_share(f.config(), f.training());
  const Layer layer = !options.source.empty() ? with_source(f.config(), options.source)
                      : shares                ? with_training_source(f.config())
                                              : f.config();
  const std::string source = source_of(layer);
  require(!source.empty() || options.images, "give it a source");
  const bool timed = options.missing == MissingData::stand_in;
  TrainedImages& known = f.state().images =
      known_without_source(f.config(), with_mean(layer, timed));
  choose_colours(f.config(), own_source, sampling);
  if (options.images) return options.images(file_decoding(f, known));

  const bool files = holds_files(layer);
  const auto open = [&] {
    try {
      if (!files) return open_records(layer);
      return open_files(f, layer, exists(source) ? file_decoding(f, known) : data::Decoding(),
                        known);
    } catch (const Error& error) {
      if (exists(source) || !f.training()) throw;
      throw Error(error.what() + cure_by_variables(f.net(), source), error.kind());
    }
  };
  const auto choose_order = [&](bool by_class, int64_t size) {
    sampling.shuffle = is_listed(f.config()) ? f.shuffles(layer.image_data_param(), by_class, size)
                                             : f.shuffles(layer.data_param(), by_class, size);
    if (is_listed(f.config())) sampling.skip = layer.image_data_param().rand_skip();
  };
  if (f.stands_in_for(source, has_size(known) || sampling.crop > 0, open)) {
    choose_order(/*by_class=*/false, 0);
    return stand_in(f, sampling);
  }

  std::unique_ptr<data::Dataset> images = open();
  if (!files || !known.from_database() || f.training()) {
    known.clear_size();
    known.clear_from_database();
    known.MergeFrom(inspect(layer, *images, files));
  }
  if (shares) images = share_of(std::move(images), *known.mutable_held_out(), f.training());
  if (files && (resamples(layer) || configured_decoding(layer).height > 0))
    keep_copies(f, sampling, *images);
  choose_order(!images->classes().names.empty(), images->size());
  if (!layer.transform_param().skip_damaged()) return images;
  if (f.training() || timed) {
    sampling.on_damage = [](const std::string& message) { log_warning(message); };
    return images;
  }
  std::vector<int64_t> readable = readable_records(*images);
  return data::subset(std::move(images), std::move(readable));
}

std::optional<TrainedImages> inspect_images(const Layer& layer) {
  TrainedImages known = known_without_source(layer, with_mean(layer, /*may_lack=*/false));
  if (known.size_size() == 3 || is_listed(layer) || holds_files(layer)) return known;
  if (exists(source_of(layer))) return inspect(layer, *open_records(layer), /*files=*/false);
  if (resamples(layer)) return known;
  return std::nullopt;
}

std::vector<int64_t> readable_records(const data::Dataset& images) {
  std::vector<std::string> faults(images.size());
  data::for_each_index(images.size(), [&](int64_t i) {
    try {
      images.read(i);
    } catch (const std::exception& error) {
      faults[i] = error.what();
    }
  });
  std::vector<int64_t> readable;
  for (int64_t i = 0; i < images.size(); ++i) {
    if (faults[i].empty()) {
      readable.push_back(i);
    } else {
      log_warning(faults[i] + "; skipped it");
    }
  }
  require(!readable.empty(), "none of the {} images can be read", images.size());
  if (std::ssize(readable) < images.size())
    log_warning(
        fmt::format("Skipped {} of {} files", images.size() - readable.size(), images.size()));
  return readable;
}

}  // namespace cortado::framework
