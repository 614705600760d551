// The data sets that keep each image in a file of its own: lists and folders.
#include <algorithm>
#include <charconv>
#include <filesystem>
#include <map>
#include <set>

#include "data/files.hpp"
#include "data/images.hpp"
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
  std::vector<std::string> class_names() const override { return class_names_; }

 private:
  std::vector<ListedImage> images_;
  std::string root_;
  Decoding decoding_;
  std::vector<std::string> class_names_;
};

// Formats that cannot be decoded are listed too, so that they get a message and are not passed
// over.
bool has_image_extension(const fs::path& path) {
  static const std::set<std::string> known = {".jpg", ".jpeg", ".jpe",  ".jfif", ".png",
                                              ".bmp", ".gif",  ".pgm",  ".ppm",  ".pnm",
                                              ".tif", ".tiff", ".webp", ".heic", ".avif"};
  std::string extension = path.extension();
  for (char& letter : extension) letter = letter >= 'A' && letter <= 'Z' ? letter + 32 : letter;
  return known.contains(extension);
}

struct Listing {
  std::vector<std::string> images, folders;  // paths, in no order
};

Listing list_folder(const std::string& folder) {
  Listing listing;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with('.') || name == "__MACOSX") continue;
    if (entry->is_directory(ignored)) {
      listing.folders.push_back(entry->path());
    } else if (has_image_extension(name)) {
      listing.images.push_back(entry->path());
    }
  }
  require(!error, "cannot read the folder {}: {}", folder, error.message());
  return listing;
}

// `visited` keeps a link to a folder above from being followed for ever.
void gather(const std::string& folder, std::set<std::string>& visited,
            std::vector<std::string>& images) {
  std::error_code ignored;
  if (!visited.insert(fs::weakly_canonical(folder, ignored)).second) return;
  Listing listing = list_folder(folder);
  std::move(listing.images.begin(), listing.images.end(), std::back_inserter(images));
  std::sort(listing.folders.begin(), listing.folders.end());
  for (const std::string& inner : listing.folders) gather(inner, visited, images);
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
  std::set<std::string> visited;
  std::vector<std::string> images;
  gather(folder, visited, images);
  std::sort(images.begin(), images.end());
  return images;
}

bool is_image_folder(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) && !path_exists(path + "/data.mdb") &&
         !path_exists(path + "/CURRENT");
}

std::unique_ptr<Dataset> open_image_folder(const std::string& folder, const Decoding& decoding,
                                           std::vector<std::string> class_names) {
  std::vector<std::string> folders = list_folder(folder).folders;
  std::sort(folders.begin(), folders.end());
  require(!folders.empty(),
          "{} is not a database and holds no folders; put each class's images in a folder that "
          "has the class's name",
          folder);
  if (class_names.empty()) {
    for (const std::string& path : folders) class_names.push_back(fs::path(path).filename());
  }
  std::map<std::string, int> labels;
  for (int i = 0; i < std::ssize(class_names); ++i) labels.emplace(class_names[i], i);

  std::vector<ListedImage> images;
  for (const std::string& path : folders) {
    const auto label = labels.find(fs::path(path).filename());
    require(label != labels.end(),
            "{} is not one of the {} classes that the net is trained on; rename or remove it", path,
            class_names.size());
    std::vector<std::string> files = find_images(path);
    require(!files.empty(), "{} holds no images; remove it, or it would count as a class", path);
    for (std::string& file : files) images.push_back({std::move(file), label->second});
  }
  return open_images(std::move(images), decoding, std::move(class_names));
}

}  // namespace cortado::data
