// Caffe's tools, with their arguments.
#include <algorithm>
#include <deque>
#include <filesystem>
#include <numeric>
#include <random>

#include "apps/cortado/commands.hpp"
#include "data/files.hpp"
#include "data/formats/databases/database.hpp"
#include "data/formats/databases/datum.hpp"
#include "data/formats/image_files.hpp"
#include "data/images/images.hpp"
#include "data/outputs.hpp"
#include "data/unicode.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::app {

using namespace framework;

namespace {

constexpr int64_t kProgressInterval = 10000;

data::Backend backend_of(const std::string& name) {
  require(name == "lmdb" || name == "leveldb", "the backend must be lmdb or leveldb, not \"{}\"",
          name);
  return name == "lmdb" ? data::Backend::lmdb : data::Backend::leveldb;
}

void log_progress(int64_t done, int64_t total) {
  if (done % kProgressInterval == 0 || done == total)
    log_info(fmt::format("Processed {} files.", done));
}

void copy_records(const data::Dataset& from, const std::string& folder, data::Backend backend,
                  int key_digits) {
  data::DatabaseWriter database(folder, backend);
  for (int64_t i = 0; i < from.size(); ++i) {
    database.put(fmt::format("{:0{}}", i, key_digits), data::raw_datum(from.read(i)));
    log_progress(i + 1, from.size());
  }
  database.finish();
}

// The format that an extension or -encode_type names.
std::string format_of(const std::string& name) {
  const std::string format = data::to_lower_ascii(name.substr(name.rfind('.') + 1));
  return format == "jpeg" ? "jpg" : format;
}

// An encoded Datum keeps the file's own bytes unless the image has to change. A format that cannot
// be written then gives way to PNG.
std::string encoded_record(const std::string& file, const data::Record& image,
                           const std::string& path, const ToolFlags& flags) {
  const std::string format = format_of(flags.encode_type.empty() ? path : flags.encode_type);
  if (format == format_of(path) && data::decode_image(file, {}).sizes == image.sizes) {
    return data::encoded_datum(file, image.label);
  }
  return data::encoded_datum(
      data::encode_image(image, format == "jpg" || format == "bmp" ? format : "png"), image.label);
}

}  // namespace

void convert_imageset(const ToolFlags& flags) {
  const std::string& root = flags.arguments[0];
  require((flags.resize_height > 0) == (flags.resize_width > 0),
          "give both -resize_height and -resize_width, or neither");
  if (!flags.encode_type.empty()) {
    data::encode_image({.sizes = {1, 1, 1}, .pixels = " "}, format_of(flags.encode_type));
  }
  data::LabelledFiles listed = data::read_image_list(flags.arguments[1], root);
  std::vector<data::LabelledFile>& images = listed.files;
  if (flags.shuffle)
    std::shuffle(images.begin(), images.end(), std::mt19937(std::random_device()()));
  log_info(fmt::format("A total of {} images.", images.size()));

  data::DatabaseWriter database(flags.arguments[2], backend_of(flags.backend));
  database.name_classes(listed.class_names);
  if (!listed.class_names.empty()) {
    constexpr size_t kNames = 20;
    log_info(
        fmt::format("{} classes: {}", listed.class_names.size(), join(listed.class_names, kNames)));
  }
  const data::Decoding decoding{flags.gray ? 1 : 3, flags.resize_height, flags.resize_width};
  Dims first_sizes;
  size_t skipped = 0;
  for (int64_t i = 0; i < std::ssize(images); ++i) {
    const std::string path = root + images[i].path;
    std::string file;
    data::Record image;
    try {
      file = data::read_file(path);
      image = within(path, [&] { return data::decode_image(file, decoding); });
    } catch (const Error& error) {
      log_warning(fmt::format("Skipped an image: {}", error.what()));
      ++skipped;
      continue;
    }
    image.label = images[i].label;
    if (first_sizes.empty()) first_sizes = image.sizes;
    require(!flags.check_size || image.sizes == first_sizes, "{} is {}, but the first image is {}",
            path, to_string(image.sizes), to_string(first_sizes));
    constexpr int kLongestName = 500;  // LMDB's keys end at 511 bytes
    database.put(fmt::format("{:08}_{}", i, images[i].path.substr(0, kLongestName)),
                 flags.encoded || !flags.encode_type.empty()
                     ? within(path, [&] { return encoded_record(file, image, path, flags); })
                     : data::raw_datum(image));
    log_progress(i + 1, std::ssize(images));
  }
  require(
      skipped < images.size(),
      "none of the images could be read. The root \"{}\" is put before each path as it is, with "
      "no slash added",
      root);
  database.finish();
  if (skipped > 0) log_warning(fmt::format("Skipped {} of {} images", skipped, images.size()));
}

void compute_image_mean(const ToolFlags& flags) {
  if (flags.arguments.size() == 2) data::declare_output(flags.arguments[1]);
  const auto dataset = data::open_datums(flags.arguments[0]);
  const Dims sizes = dataset->read(0).sizes;
  std::vector<double> sums(product(sizes));
  std::vector<float> pixels(sums.size());
  for (int64_t i = 0; i < dataset->size(); ++i) {
    const data::Record record = dataset->read(i);
    if (record.sizes != sizes) {
      fail("{} is {}, but the first record is {}; a mean needs images of one size",
           dataset->describe(i), to_string(record.sizes), to_string(sizes));
    }
    load_values(Tensor::packed(record.type, sizes), record.pixels.data(), pixels.data());
    std::transform(sums.begin(), sums.end(), pixels.begin(), sums.begin(), std::plus());
    log_progress(i + 1, dataset->size());
  }

  proto::BlobProto mean;
  mean.set_num(1);
  mean.set_channels(static_cast<int>(sizes[0]));
  mean.set_height(static_cast<int>(sizes[1]));
  mean.set_width(static_cast<int>(sizes[2]));
  for (const double sum : sums) mean.add_data(static_cast<float>(sum / dataset->size()));
  if (flags.arguments.size() == 2) {
    log_info("Write to " + flags.arguments[1]);
    data::write_file(flags.arguments[1], mean.SerializeAsString());
  }
  log_info(fmt::format("Number of channels: {}", sizes[0]));
  const int64_t area = sizes[1] * sizes[2];
  for (int64_t c = 0; c < sizes[0]; ++c) {
    const double sum = std::accumulate(sums.begin() + c * area, sums.begin() + (c + 1) * area, 0.0);
    log_info(fmt::format("mean_value channel [{}]: {:g}", c, sum / area / dataset->size()));
  }
}

void convert_mnist_data(const ToolFlags& flags) {
  const std::vector<std::string>& paths = flags.arguments;
  copy_records(*data::open_idx(paths[0], paths[1]), paths[2], backend_of(flags.backend), 8);
}

void convert_cifar_data(const ToolFlags& flags) {
  const std::string &from = flags.arguments[0], &to = flags.arguments[1],
                    &kind = flags.arguments[2];
  const auto train_set = data::open_cifar10(from),
             test_set = data::open_cifar10(from + "/test_batch.bin");
  copy_records(*train_set, to + "/cifar10_train_" + kind, backend_of(kind), 5);
  copy_records(*test_set, to + "/cifar10_test_" + kind, backend_of(kind), 5);
}

void extract_features(const ToolFlags& flags) {
  const std::vector<std::string>& arguments = flags.arguments;
  const std::vector<std::string> blobs = split_commas(arguments[2]),
                                 folders = split_commas(arguments[3]);
  require(blobs.size() == folders.size(), "there are {} blobs but {} databases; name one for each",
          blobs.size(), folders.size());
  for (const std::string& folder : folders) data::declare_output(folder);
  const int batches = parse_count(arguments[4], "the number of batches");
  RunFlags run = flags.run;
  if (arguments.size() > 6) {
    require(arguments[6] == "CPU" || arguments[6] == "GPU", "expected CPU or GPU, not \"{}\"",
            arguments[6]);
    run.cpu = arguments[6] == "CPU";
    if (!run.cpu) run.gpu = arguments.size() > 7 ? arguments[7] : "0";
  }

  require(!split_commas(arguments[0]).empty(), "name the weights to read");
  const auto opened =
      open_net(net_source(arguments[1], arguments[0], proto::TEST, run), run_options(run));
  Net& net = *opened;
  for (const std::string& blob : blobs) net.keep(blob);
  std::deque<data::DatabaseWriter> databases;
  for (const std::string& folder : folders)
    databases.emplace_back(folder, backend_of(arguments[5]));

  std::vector<int64_t> written(blobs.size());
  for (int batch = 0; batch < batches; ++batch) {
    net.forward();
    for (size_t i = 0; i < blobs.size(); ++i) {
      Array features = net.blob(blobs[i]);
      require(features.sizes.size() <= 4,
              "\"{}\" is {}, and a Datum holds no more than 3 axes a sample", blobs[i],
              to_string(features.sizes));
      features.sizes.resize(4, 1);
      data::Record record{.sizes = {features.sizes.begin() + 1, features.sizes.end()},
                          .type = DataType::f32};
      const int64_t count = product(record.sizes);
      for (int64_t n = 0; n < features.sizes[0]; ++n) {
        record.pixels = {reinterpret_cast<const char*>(&features.values[n * count]),
                         count * sizeof(float)};
        databases[i].put(fmt::format("{:010}", written[i]++), data::raw_datum(record));
      }
    }
  }
  for (size_t i = 0; i < blobs.size(); ++i) {
    databases[i].finish();
    log_info(fmt::format("Extracted features of {} query images for feature blob {}", written[i],
                         blobs[i]));
  }
}

void upgrade_net_proto_text(const ToolFlags& flags) {
  data::declare_output(flags.arguments[1]);
  Overrides overrides = overrides_of(flags.run);
  const proto::NetParameter net = read_net(flags.arguments[0], overrides);
  overrides.require_all_used();
  data::write_file(flags.arguments[1], net_text(net));
  log_info("Wrote upgraded NetParameter text proto to " + flags.arguments[1]);
}

}  // namespace cortado::app
