#include "data/formats/image_files.hpp"

#include <algorithm>
#include <filesystem>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/databases/database.hpp"
#include "data/formats/lists/lists.hpp"
#include "data/formats/masks.hpp"
#include "data/images/copies.hpp"
#include "data/images/signatures.hpp"
#include "data/parallel.hpp"
#include "data/unicode.hpp"

namespace cortado::data {
namespace {

// See Dataset::stratum().
std::vector<int> strata_of(const LabelledFiles& images) {
  std::vector<int> strata;
  for (const LabelledFile& file : images.files) strata.push_back(file.label);
  std::vector<int64_t> counts(images.class_names.size());
  for (const std::vector<int>& tags : images.tags) {
    for (const int tag : tags) ++counts[tag];
  }
  for (size_t i = 0; i < images.tags.size(); ++i) {
    const auto rarity = [&](int tag) { return std::pair(counts[tag], tag); };
    strata[i] = images.tags[i].empty() ? -1 : std::ranges::min(images.tags[i], {}, rarity);
  }
  std::vector<float> firsts;
  for (const std::vector<float>& numbers : images.numbers) firsts.push_back(numbers[0]);
  std::ranges::sort(firsts);
  for (size_t i = 0; i < firsts.size(); ++i) {
    const auto rank = std::ranges::lower_bound(firsts, images.numbers[i][0]) - firsts.begin();
    strata[i] = static_cast<int>(10 * rank / std::ssize(firsts));
  }
  return strata;
}

class ImageFiles : public Dataset {
 public:
  ImageFiles(LabelledFiles images, const Decoding& decoding)
      : images_(std::move(images)), strata_(strata_of(images_)), decoding_(decoding) {
    mask_labels_.resize(UINT8_MAX + 1, -1);
    for (const auto& [value, label] : images_.mask_labels) mask_labels_[value] = label;
  }

  int64_t size() const override { return std::ssize(images_.files); }
  Task task() const override { return images_.task; }
  int stratum(int64_t index) const override { return strata_[index]; }
  std::string file(int64_t index) const override { return images_.files[index].path; }
  std::string describe(int64_t index) const override { return file(index); }
  Classes classes() const override {
    if (!images_.class_names.empty()) return {.names = images_.class_names};
    LabelledPaths paths;
    for (const auto& [path, label] : images_.files) paths.emplace_back(path, label);
    return {.folders = folders_by_label(paths)};
  }

  bool keep_copies(const std::shared_ptr<Copies>& copies) override {
    constexpr int64_t kSamples = 64;
    copies_ = copies;
    for (int64_t i = 0; i < size(); i += size() / kSamples + 1) {
      if (may_be_large(file(i))) return true;
    }
    return false;
  }

  Record read(int64_t index) const override { return read_view(index, {}); }
  Record read_view(int64_t index, const Framing& framing) const override {
    const std::string& path = images_.files[index].path;
    Copies* copies = copies_ && may_be_large(path) ? copies_.get() : nullptr;
    Record record = read_picture({path, decoding_, framing}, copies);
    record.label = images_.files[index].label;
    if (task() == Task::numbers) record.targets = images_.numbers[index];
    if (task() == Task::tags) {
      record.targets.resize(images_.class_names.size());
      for (const int tag : images_.tags[index]) record.targets[tag] = 1;
    }
    if (task() == Task::masks) add_mask(images_.masks[index], framing, copies, record);
    return record;
  }

 private:
  // The framing chooses the same view as for the image, which has the same size.
  void add_mask(const std::string& path, const Framing& framing, Copies* copies,
                Record& record) const {
    const Record mask = read_picture({path, decoding_, framing, /*mask=*/true}, copies);
    bool unchanged = mask.sizes[1] == record.sizes[1] && mask.sizes[2] == record.sizes[2];
    record.mask = mask.pixels;
    for (char& value : record.mask) {
      const int label = mask_labels_[static_cast<uint8_t>(value)];
      unchanged &= label >= 0;
      value = static_cast<char>(label);
    }
    require(unchanged, "{} or its image changed while it was in use", path);
  }

  LabelledFiles images_;
  std::vector<int> strata_;
  std::vector<int> mask_labels_;  // by value; -1 for one that no mask had
  Decoding decoding_;
  std::shared_ptr<Copies> copies_;
};

bool holds_image(const std::string& path) {
  // Most cameras' raw files are TIFFs by their first bytes.
  static const FileKind raw = {.extensions = {".3fr", ".arw", ".dng", ".erf", ".iiq", ".nef",
                                              ".nrw", ".pef", ".sr2", ".srw"}};
  return !raw.has_extension(path) && image_format(read_start(path, kSignatureBytes).value_or(""));
}

const FileKind& image_kind() {
  static const FileKind kind = {
      "images",
      {".jpg", ".jpeg", ".jpe", ".jfif", ".png",  ".bmp",  ".dib",  ".gif",  ".pbm", ".pgm",
       ".ppm", ".pnm",  ".pam", ".tif",  ".tiff", ".webp", ".heic", ".heif", ".hif", ".avif"},
      holds_image};
  return kind;
}

}  // namespace

std::vector<std::string> find_images(const std::string& folder) {
  return find_files(folder, image_kind());
}

std::vector<std::string> listed_images(const std::string& list) {
  return listed_paths(list, image_kind());
}

bool has_list_name(const std::string& path) {
  const std::string name = to_lower_ascii(path);
  return name.ends_with(".csv") || name.ends_with(".tsv") || name.ends_with(".txt");
}

bool is_image_folder(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) && !path_exists(path + "/data.mdb") &&
         !path_exists(path + "/CURRENT") && !path_exists(path + kUnfinishedMark);
}

LabelledFiles find_labelled_images(const std::string& source, const Labelling& labelling) {
  if (is_image_folder(source)) {
    const Task asked = labelling.task.value_or(Task::masks);
    require(asked == Task::masks || asked == Task::classes,
            "{} is a folder, but tags and numbers come from a list", source);
    const std::optional<MaskFolders> folders = find_mask_folders(source);
    if (folders && asked == Task::masks)
      return find_masked_images(*folders, labelling, image_kind());
    require(labelling.task != Task::masks, "{} must hold a folder images/ and a folder masks/",
            source);
    return find_labelled_files(source, image_kind());
  }
  LabelledFiles listed = read_list(source, labelling, image_kind());
  listed.damaged.resize(listed.files.size());
  for_each_index(std::ssize(listed.files), [&](int64_t i) {
    const std::string& path = listed.files[i].path;
    if (!path_exists(path))
      listed.damaged[i] =
          fmt::format("cannot read {}: No such file, but {} lists it", path, source);
  });
  std::erase(listed.damaged, "");
  return listed;
}

LabelledFiles read_image_list(const std::string& list, const std::string& root) {
  LabelledFiles listed = read_list(list, {.task = Task::classes, .root = root}, image_kind());
  require_no_faults(listed.faults);
  for (LabelledFile& file : listed.files) file.path.erase(0, root.size());
  return listed;
}

std::unique_ptr<Dataset> open_images(LabelledFiles images, const Decoding& decoding) {
  require_no_faults(images.faults);
  require(!images.files.empty(), "there are no images");
  return std::make_unique<ImageFiles>(std::move(images), decoding);
}

}  // namespace cortado::data
