#include "data/formats/masks.hpp"

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/lists/cells.hpp"
#include "data/images/images.hpp"
#include "data/parallel.hpp"
#include "data/unicode.hpp"

namespace cortado::data {
namespace {

namespace fs = std::filesystem;

using ValueNames = std::map<int, std::string>;

// A file's place below its folder, without its extension.
std::string stem_below(const std::string& path, const std::string& folder) {
  return to_nfc(fs::path(path).lexically_relative(folder).replace_extension().string());
}

// As in cat_mask.png for cat.jpg.
std::string without_mask_ending(const std::string& stem) {
  const size_t mark = stem.find_last_of("_-.");
  if (mark == std::string::npos) return stem;
  static const std::set<std::string> endings = {"mask", "label", "seg", "segmentation", "gt"};
  return endings.contains(to_lower_ascii(stem.substr(mark + 1))) ? stem.substr(0, mark) : stem;
}

struct MaskedImage {
  std::string image, mask;
  std::vector<int> values;
  std::string fault, damage;
};

std::vector<MaskedImage> pair_files(const MaskFolders& folders, const FileKind& kind,
                                    std::vector<std::string>& faults) {
  std::map<std::string, MaskedImage> by_stem;
  const auto take = [&](std::string& place, const std::string& path) {
    if (!place.empty())
      faults.push_back(fmt::format("{} and {} have one name; keep one", place, path));
    place = path;
  };
  for (const std::string& image : find_files(folders.images, kind))
    take(by_stem[stem_below(image, folders.images)].image, image);
  require(!by_stem.empty(), "{} holds no {}", folders.images, kind.plural);
  for (const std::string& mask : find_files(folders.masks, kind)) {
    const std::string stem = stem_below(mask, folders.masks);
    take(by_stem[by_stem.contains(stem) ? stem : without_mask_ending(stem)].mask, mask);
  }
  std::vector<MaskedImage> pairs;
  for (auto& [stem, pair] : by_stem) {
    if (pair.mask.empty()) {
      faults.push_back(fmt::format("{} has no mask; add {}.png, or remove it", pair.image,
                                   (fs::path(folders.masks) / stem).string()));
    } else if (pair.image.empty()) {
      faults.push_back(fmt::format("{} is the mask of no image in {}; add the image, or remove it",
                                   pair.mask, folders.images));
    } else {
      pairs.push_back(std::move(pair));
    }
  }
  return pairs;
}

void inspect_pair(MaskedImage& pair) {
  try {
    const std::string image = read_file(pair.image), file = read_file(pair.mask);
    const Dims size = within(pair.image, [&] { return image_size(image); });
    const Record mask = within(pair.mask, [&] { return decode_mask(file); });
    if (size != Dims{mask.sizes[1], mask.sizes[2]}) {
      pair.fault = fmt::format("{} is {}x{} pixels, but {} is {}x{}; give both one size", pair.mask,
                               mask.sizes[2], mask.sizes[1], pair.image, size[1], size[0]);
    }
    std::array<bool, 256> seen{};
    for (const char value : mask.pixels) seen[static_cast<uint8_t>(value)] = true;
    for (int value = 0; value < std::ssize(seen); ++value) {
      if (seen[value]) pair.values.push_back(value);
    }
  } catch (const Error& error) {
    pair.damage = error.what();
  }
}

// Empty if there is none.
std::string find_names_file(const MaskFolders& folders) {
  for (const fs::path& folder : {fs::path(folders.top), fs::path(folders.top) / ".."}) {
    const std::string found = find_entry(folder, {"classes.txt", "class_names.txt"});
    if (!found.empty()) return found;
  }
  return "";
}

// A name a line, from the value 0 on; or on every line a value and then a name.
ValueNames read_names(const std::string& path, bool& has_values) {
  const std::vector<Line> lines = read_lines(path);
  const auto end_of_value = [](const Line& line) { return line.text.find_first_of(" \t,;:="); };
  const auto value_of = [&](const Line& line) {
    return whole_number(line.text.substr(0, end_of_value(line)));
  };
  has_values = std::ranges::all_of(lines, [&](const Line& line) {
    return value_of(line) &&
           line.text.find_first_not_of(" \t,;:=", end_of_value(line)) != std::string::npos;
  });
  ValueNames names;
  std::set<std::string> seen;
  for (const Line& line : lines) {
    const int value = has_values ? *value_of(line) : static_cast<int>(names.size());
    const size_t start =
        has_values ? line.text.find_first_not_of(" \t,;:=", end_of_value(line)) : 0;
    const std::string name = to_nfc(line.text.substr(start));
    require(is_utf8(name), "{}:{}: the name is not UTF-8; save the file as that", path,
            line.number);
    require(value >= 0 && value <= UINT8_MAX, "{}:{}: a mask's values are from 0 to 255", path,
            line.number);
    require(names.emplace(value, name).second && seen.insert(name).second,
            "{}:{}: an earlier line has this name or value; give each class its own", path,
            line.number);
  }
  require(!names.empty(), "{} names no classes; put a name on each line, or remove it", path);
  return names;
}

// Settles what the values in a set's masks stand for.
class Legend {
 public:
  Legend(const std::vector<MaskedImage>& pairs, const Labelling& labelling, std::string file)
      : file_(std::move(file)), masks_(std::ssize(pairs)) {
    for (const MaskedImage& pair : pairs) {
      if (is_blurred(pair)) continue;
      for (const int value : pair.values) ++counts_[value];
    }
    bool has_values = false;
    if (!file_.empty()) names = read_names(file_, has_values);
    static const std::set<std::string> voids = {"void", "ignore", "ignored", "unlabeled",
                                                "unlabelled"};
    const bool names_white =
        names.contains(kWhite) && !voids.contains(to_lower_ascii(names[kWhite]));
    ignored = labelling.ignored_value.value_or(is_black_and_white() || names_white ? -1 : kWhite);
    require(ignored >= -1 && ignored <= kWhite, "ignore_value is {}; it must be from -1 to 255",
            ignored);
    if (names.size() == 2 && !has_values && ignored != kWhite && is_black_and_white())
      names = {{0, names[0]}, {kWhite, names[1]}};
    if (file_.empty()) name_by_value();
    names.erase(ignored);
    require(names.size() <= kIgnoredLabel, "masks may have at most {} classes", kIgnoredLabel);
  }

  // Empty if all its values are known.
  std::string fault_of(const MaskedImage& pair) const {
    if (is_blurred(pair)) {
      return fmt::format(
          "{} holds {} values, so its edges seem blurred; give each pixel one class's value, and "
          "scale masks by the nearest pixel",
          pair.mask, pair.values.size());
    }
    for (const int value : pair.values) {
      if (value == ignored || names.contains(value)) continue;
      return fmt::format(
          "{} holds the unknown value {}, {}", pair.mask, value,
          file_.empty() ? "which no other mask has; correct it, or name the classes in classes.txt"
                        : fmt::format("which {} does not name; correct one of them", file_));
    }
    return "";
  }

  ValueNames names;
  int ignored = -1;

 private:
  static constexpr int kWhite = 255;

  bool is_blurred(const MaskedImage& pair) const {
    constexpr size_t kMostValues = 64;
    return file_.empty() && pair.values.size() > kMostValues;
  }
  // Whether white is a class, since the masks have nothing else but black, and strays.
  bool is_black_and_white() const {
    return counts_.contains(kWhite) && std::ranges::all_of(counts_, [&](const auto& entry) {
             return entry.first == 0 || entry.first == kWhite || is_stray(entry.first);
           });
  }
  // One mask of many has it, and it does not continue the other values.
  bool is_stray(int value) const {
    constexpr int64_t kManyMasks = 5;
    return masks_ >= kManyMasks && counts_.at(value) == 1 && value > std::ssize(counts_) &&
           value != kWhite && !counts_.contains(value - 1);
  }
  void name_by_value() {
    for (const auto& [value, count] : counts_) {
      if (!is_stray(value)) names[value] = std::to_string(value);
    }
  }

  const std::string file_;
  const int64_t masks_;
  std::map<int, int64_t> counts_;  // of the masks that hold each value
};

}  // namespace

std::optional<MaskFolders> find_mask_folders(const std::string& source) {
  const auto within_folder = [](const fs::path& top) {
    const MaskFolders found{find_entry(top, {"images", "image", "imgs"}),
                            find_entry(top, {"masks", "mask"}), top};
    std::error_code ignored;
    const bool both =
        fs::is_directory(found.images, ignored) && fs::is_directory(found.masks, ignored);
    return both ? std::optional(found) : std::nullopt;
  };
  if (std::optional<MaskFolders> own = within_folder(source)) return own;
  const fs::path part = (fs::path(source) / "").lexically_normal().parent_path();
  std::optional<MaskFolders> above = within_folder((part / ".." / "..").lexically_normal());
  std::error_code ignored;
  if (!above || !fs::equivalent(above->images, part.parent_path(), ignored)) return std::nullopt;
  return MaskFolders{part, fs::path(above->masks) / part.filename(), above->top};
}

LabelledFiles find_masked_images(const MaskFolders& folders, const Labelling& labelling,
                                 const FileKind& kind) {
  LabelledFiles found{.task = Task::masks};
  std::vector<MaskedImage> pairs = pair_files(folders, kind, found.faults);
  for_each_index(std::ssize(pairs), [&](int64_t i) { inspect_pair(pairs[i]); });
  const Legend legend(pairs, labelling, find_names_file(folders));
  for (const auto& [value, name] : legend.names) {
    found.mask_labels[value] = static_cast<int>(found.class_names.size());
    found.class_names.push_back(name);
  }
  for (MaskedImage& pair : pairs) {
    if (!pair.damage.empty()) {
      found.damaged.push_back(pair.damage);
      continue;
    }
    for (const std::string& fault : {pair.fault, legend.fault_of(pair)}) {
      if (!fault.empty()) found.faults.push_back(fault);
    }
    found.files.push_back({std::move(pair.image)});
    found.masks.push_back(std::move(pair.mask));
    std::vector<int>& labels = found.tags.emplace_back();
    for (const int value : pair.values) {
      if (legend.names.contains(value)) labels.push_back(found.mask_labels.at(value));
    }
  }
  found.ignored_value = legend.ignored;
  if (legend.ignored >= 0) found.mask_labels[legend.ignored] = kIgnoredLabel;
  return found;
}

}  // namespace cortado::data
