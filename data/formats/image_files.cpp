// The data sets that keep each image in a file of its own: lists and folders.
#include <charconv>
#include <filesystem>

#include "data/files.hpp"
#include "data/formats/folders.hpp"
#include "data/images/images.hpp"
#include "data/require.hpp"

namespace cortado::data {
namespace {

namespace fs = std::filesystem;

class ImageFiles : public Dataset {
 public:
  ImageFiles(std::vector<ListedImage> images, std::string root, const Decoding& decoding,
             std::vector<std::string> class_names)
      : images_(std::move(images)),
        root_(std::move(root)),
        decoding_(decoding),
        class_names_(std::move(class_names)) {}

  int64_t size() const override { return static_cast<int64_t>(images_.size()); }
  Record read(int64_t index) const override { return read_view(index, {}); }
  Record read_view(int64_t index, const Framing& framing) const override {
    const std::string path = describe(index);
    const std::string bytes = read_file(path);
    Record record = within(path, [&] { return decode_image(bytes, decoding_, framing); });
    record.label = images_[index].label;
    return record;
  }
  std::string describe(int64_t index) const override { return root_ + images_[index].path; }
  Classes classes() const override { return {class_names_}; }

 private:
  std::vector<ListedImage> images_;
  std::string root_;
  Decoding decoding_;
  std::vector<std::string> class_names_;
};

// Formats that cannot be decoded are listed too, so that they get a message and are not passed
// over.
const FileKind& image_kind() {
  static const FileKind kind = {"images",
                                {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".pgm",
                                 ".ppm", ".pnm", ".tif", ".tiff", ".webp", ".heic", ".avif"}};
  return kind;
}

}  // namespace

std::vector<ListedImage> read_image_list(const std::string& list) {
  constexpr const char* kSeparators = " \t,";
  std::vector<ListedImage> images;
  const std::vector<Line> lines = read_lines(list);
  for (const auto& [number, text] : lines) {
    const size_t gap = text.find_last_of(kSeparators);
    const char* end = text.data() + text.size();
    int label = 0;
    const auto parsed = std::from_chars(text.data() + (gap + 1), end, label);
    const bool good = gap != std::string::npos && parsed.ec == std::errc() && parsed.ptr == end;
    // A header, such as "path,label", comes first and holds nothing like a file's name.
    if (!good && gap != std::string::npos && number == lines[0].number &&
        text.find_first_of("./") == std::string::npos) {
      continue;
    }
    require(good, "{}:{}: expected a path and then an integer label, but found \"{:.200}\"", list,
            number, text);
    std::string path = text.substr(0, text.find_last_not_of(kSeparators, gap) + 1);
    if (path.size() > 2 && path.front() == '"' && path.back() == '"') {
      path = path.substr(1, path.size() - 2);
    }
    images.push_back({std::move(path), label});
  }
  require(!images.empty(), "{} lists no images", list);
  return images;
}

std::unique_ptr<Dataset> open_image_list(const std::string& list, const std::string& root,
                                         const Decoding& decoding) {
  return std::make_unique<ImageFiles>(read_image_list(list), root, decoding,
                                      std::vector<std::string>());
}

std::unique_ptr<Dataset> open_images(std::vector<ListedImage> images, const Decoding& decoding,
                                     std::vector<std::string> class_names) {
  require(!images.empty(), "there are no images");
  return std::make_unique<ImageFiles>(std::move(images), "", decoding, std::move(class_names));
}

std::vector<std::string> find_images(const std::string& folder) {
  return find_files(folder, image_kind());
}

bool is_image_folder(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) && !path_exists(path + "/data.mdb") &&
         !path_exists(path + "/CURRENT");
}

std::unique_ptr<Dataset> open_image_folder(const std::string& folder, const Decoding& decoding) {
  std::vector<std::string> class_names;
  std::vector<ListedImage> images;
  for (auto& [path, label] : find_labelled_files(folder, image_kind(), class_names)) {
    images.push_back({std::move(path), label});
  }
  return open_images(std::move(images), decoding, std::move(class_names));
}

}  // namespace cortado::data
