#include "data/formats/databases/database.hpp"

#include <filesystem>
#include <map>
#include <mutex>
#include <set>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/databases/datum.hpp"
#include "data/formats/dataset.hpp"
#include "data/formats/safetensors.hpp"
#include "data/outputs.hpp"

namespace cortado::data {
namespace {

class Datums : public Dataset {
 public:
  Datums(const std::string& folder, const Decoding& decoding)
      : folder_(folder), database_(Database::open(folder)), decoding_(decoding) {
    require(database_->size() > 0, "the database {} holds no records", folder);
  }

  int64_t size() const override { return database_->size(); }
  Record read(int64_t index) const override { return read_view(index, {}); }
  Record read_view(int64_t index, const Framing& framing) const override {
    try {
      const auto scratch = std::make_shared<std::string>();
      Record record = parse_datum(database_->value(index, *scratch), decoding_, framing);
      if (!record.storage) record.storage = scratch;
      return record;
    } catch (const Error& error) {
      fail("{}: {}", describe(index), error.what());
    }
  }
  std::string describe(int64_t index) const override {
    return fmt::format("record {} (\"{}\") of {}", index, database_->key(index), folder_);
  }
  int stratum(int64_t index) const override {
    std::string scratch;
    return datum_label(database_->value(index, scratch)).value_or(0);
  }
  Classes classes() const override {
    const std::string names = folder_ + kClassNamesFile;
    if (!path_exists(names)) return {.folders = folders_by_label(labelled_paths())};
    const std::string text = read_text(names);
    return {.names = within(names, [&] { return parse_json_list(text); })};
  }

 private:
  // convert_imageset's keys are a number, "_" and a path. To read every label would be to read the
  // whole database, so this takes each folder's first record, and some thousands more.
  LabelledPaths labelled_paths() const {
    constexpr int64_t kSamples = 2048;
    constexpr size_t kMostFolders = 100000;
    const int64_t stride = size() / kSamples + 1;
    std::set<std::string_view> folders;
    std::vector<std::pair<std::string_view, int64_t>> chosen;
    for (int64_t i = 0; i < size(); ++i) {
      const std::string_view key = database_->key(i);
      const size_t mark = key.find_first_not_of("0123456789");
      const size_t slash = key.rfind('/');
      if (slash == std::string_view::npos || folders.size() > kMostFolders) return {};
      const size_t start = mark > 0 && key[mark] == '_' ? mark + 1 : 0;
      if (folders.insert(key.substr(start, slash - start)).second || i % stride == 0) {
        chosen.emplace_back(key.substr(start), i);
      }
    }
    if (folders.size() < 2) return {};
    LabelledPaths paths;
    std::string scratch;
    for (const auto& [path, index] : chosen) {
      const std::optional<int> label = datum_label(database_->value(index, scratch));
      if (label) paths.emplace_back(path, *label);
    }
    return paths;
  }

  std::string folder_;
  std::shared_ptr<const Database> database_;
  Decoding decoding_;
};

}  // namespace

std::shared_ptr<const Database> Database::open(const std::string& folder) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<const Database>> opened;

  std::error_code error;
  const std::string canonical = std::filesystem::canonical(folder, error);
  require(!path_exists(folder + kUnfinishedMark),
          "the database {} is unfinished; wait for its conversion, or run that again", folder);
  require(!error, "cannot open {}: {}{}", folder, error.message(),
          folder.starts_with('/') ? "" : ". Relative paths start at the working directory");
  require_not_output(folder);
  require_not_output(folder + "/data.mdb");  // which may be a link
  const std::lock_guard lock(mutex);
  std::shared_ptr<const Database> database = opened[canonical].lock();
  if (!database) {
    const bool lmdb = path_exists(folder + "/data.mdb");
    require(lmdb || path_exists(folder + "/CURRENT"),
            "{} is neither an LMDB (a folder with data.mdb) nor a LevelDB (one with CURRENT)",
            folder);
    database = within(folder, [&] { return lmdb ? open_lmdb(folder) : open_leveldb(folder); });
    opened[canonical] = database;
  }
  return database;
}

std::unique_ptr<Dataset> open_datums(const std::string& folder, const Decoding& decoding) {
  return std::make_unique<Datums>(folder, decoding);
}

}  // namespace cortado::data
