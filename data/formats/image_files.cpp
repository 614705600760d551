// The data sets that keep each image in a file of its own: lists and folders.
#include <filesystem>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/databases/database.hpp"
#include "data/formats/lists.hpp"
#include "data/images/images.hpp"
#include "data/images/signatures.hpp"

namespace cortado::data {
namespace {

class ImageFiles : public Dataset {
 public:
  ImageFiles(LabelledFiles images, std::string root, const Decoding& decoding)
      : images_(std::move(images)), root_(std::move(root)), decoding_(decoding) {}

  int64_t size() const override { return std::ssize(images_.files); }
  Record read(int64_t index) const override { return read_view(index, {}); }
  Record read_view(int64_t index, const Framing& framing) const override {
    const std::string path = describe(index);
    const std::string bytes = read_file(path);
    Record record = within(path, [&] { return decode_image(bytes, decoding_, framing); });
    record.label = images_.files[index].label;
    return record;
  }
  std::string describe(int64_t index) const override { return root_ + images_.files[index].path; }
  Classes classes() const override {
    if (!images_.class_names.empty()) return {.names = images_.class_names};
    LabelledPaths paths;
    for (const auto& [path, label] : images_.files) paths.emplace_back(path, label);
    return {.folders = folders_by_label(paths)};
  }

 private:
  LabelledFiles images_;
  std::string root_;
  Decoding decoding_;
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

LabelledFiles read_image_list(const std::string& list, const std::string& root) {
  return read_list(list, root, image_kind());
}

std::unique_ptr<Dataset> open_image_list(const std::string& list, const std::string& root,
                                         const Decoding& decoding) {
  return std::make_unique<ImageFiles>(read_image_list(list, root), root, decoding);
}

std::unique_ptr<Dataset> open_images(std::vector<ListedImage> images, const Decoding& decoding) {
  require(!images.empty(), "there are no images");
  return std::make_unique<ImageFiles>(LabelledFiles{std::move(images)}, "", decoding);
}

std::vector<std::string> find_images(const std::string& folder) {
  return find_files(folder, image_kind());
}

bool is_image_folder(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) && !path_exists(path + "/data.mdb") &&
         !path_exists(path + "/CURRENT") && !path_exists(path + kUnfinishedMark);
}

std::unique_ptr<Dataset> open_image_folder(const std::string& folder, const Decoding& decoding) {
  return std::make_unique<ImageFiles>(find_labelled_files(folder, image_kind()), "", decoding);
}

}  // namespace cortado::data
