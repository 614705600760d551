#include "data/formats/database.hpp"

#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>

#include "data/formats/dataset.hpp"
#include "data/formats/datum.hpp"
#include "data/files.hpp"
#include "data/outputs.hpp"
#include "data/require.hpp"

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

 private:
  std::string folder_;
  std::shared_ptr<const Database> database_;
  Decoding decoding_;
};

void remove_folder(const std::string& folder) {
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
}

}  // namespace

std::shared_ptr<const Database> Database::open(const std::string& folder) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<const Database>> opened;

  std::error_code error;
  const std::string canonical = std::filesystem::canonical(folder, error);
  require(!error, "cannot open the database {}: {}. Relative paths start at the working directory",
          folder, error.message());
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

DatabaseWriter::DatabaseWriter(std::string folder, Backend backend) : folder_(std::move(folder)) {
  if (mkdir(folder_.c_str(), 0777) != 0) {
    require(errno != EEXIST, "{} exists already; remove it or choose another name", folder_);
    fail("cannot create {}: {}", folder_, std::strerror(errno));
  }
  try {
    store_ = within(folder_, [&] {
      return backend == Backend::lmdb ? create_lmdb(folder_) : create_leveldb(folder_);
    });
  } catch (...) {
    remove_folder(folder_);
    throw;
  }
}

DatabaseWriter::~DatabaseWriter() {
  if (!store_) return;
  store_.reset();
  remove_folder(folder_);
}

void DatabaseWriter::put(std::string key, std::string value) {
  constexpr size_t kBytesPerCommit = size_t{64} << 20;
  pending_bytes_ += key.size() + value.size();
  pending_.emplace_back(std::move(key), std::move(value));
  if (pending_bytes_ >= kBytesPerCommit) commit();
}

void DatabaseWriter::finish() {
  commit();
  within(folder_, [&] { store_->finish(); });
  store_.reset();
}

void DatabaseWriter::commit() {
  within(folder_, [&] { store_->commit(pending_); });
  pending_.clear();
  pending_bytes_ = 0;
}

}  // namespace cortado::data
