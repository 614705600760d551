#include "framework/infer/mask_files.hpp"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <numeric>
#include <set>

#include "data/files.hpp"
#include "data/images/codecs/codecs.hpp"
#include "data/images/picture.hpp"
#include "framework/log.hpp"

namespace cortado::framework {
namespace {

namespace fs = std::filesystem;

// A note in each file, which comes before its pixels and after a palette of at most 768 bytes.
constexpr const char* kPredictedNote = "A mask that Cortado predicted";
constexpr size_t kBytesUpToNote = 1024;

// By label.
std::vector<uint8_t> mask_values(const std::vector<std::string>& names) {
  std::vector<uint8_t> values(names.size());
  bool numbered = true;
  for (size_t label = 0; label < names.size(); ++label) {
    const char* end = names[label].data() + names[label].size();
    const auto [stop, error] = std::from_chars(names[label].data(), end, values[label]);
    numbered &= stop == end && error == std::errc();
  }
  if (!numbered || std::set(values.begin(), values.end()).size() < values.size())
    std::iota(values.begin(), values.end(), 0);
  return values;
}

}  // namespace

MaskFiles::MaskFiles(const std::string& folder, const std::vector<Image>& images) {
  const auto whole = [](const std::string& file) { return fs::absolute(file).lexically_normal(); };
  fs::path shared = whole(images.at(0).file).parent_path();
  for (const Image& image : images) {
    const fs::path own = whole(image.file).parent_path();
    while (std::ranges::mismatch(shared, own).in1 != shared.end()) shared = shared.parent_path();
  }
  // Of cat.jpg and cat.png, the second keeps its extension in its name.
  std::map<fs::path, fs::path> image_of;
  for (const Image& image : images) {
    const fs::path below = whole(image.file).lexically_relative(shared);
    fs::path name = fs::path(below).replace_extension(".png");
    for (fs::path longer = below; image_of.try_emplace(name, below).first->second != below;)
      name = longer += ".png";
    const std::string& path = paths_[image.file] = folder / name;
    require(!data::path_exists(path) ||
                data::read_start(path, kBytesUpToNote).value_or("").find(kPredictedNote) !=
                    std::string::npos,
            "the mask of {} would overwrite {}, which is no earlier prediction; name another "
            "folder with -out",
            image.file, path);
  }
}

std::string MaskFiles::write(const Prediction& found) const {
  const std::vector<uint8_t> values = mask_values(found.class_names);
  std::vector<std::array<uint8_t, 3>> palette(std::ranges::max(values) + 1);
  for (size_t label = 0; label < values.size(); ++label)
    palette[values[label]] = data::class_colour(static_cast<int>(label));
  data::Bitmap indices{.height = found.height, .width = found.width, .channels = 1};
  indices.pixels.resize(found.mask.size());
  std::ranges::transform(found.mask, indices.pixels.begin(),
                         [&](uint8_t label) { return values[label]; });
  const std::string& path = paths_.at(found.file);
  std::error_code reported_below;
  fs::create_directories(fs::path(path).parent_path(), reported_below);
  data::write_file(path, data::encode_palette_png(indices, palette, kPredictedNote));
  return path;
}

}  // namespace cortado::framework
