#include "cortado/require.hpp"
#include "data/formats/databases/database.hpp"

#ifdef CORTADO_WITH_LEVELDB
#include <leveldb/db.h>
#include <leveldb/write_batch.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

namespace cortado::data {
namespace {

void check(const leveldb::Status& status) {
  if (!status.ok()) fail("LevelDB reports: {}", status.ToString());
}

std::unique_ptr<leveldb::DB> open_folder(const std::string& folder, bool create) {
  leveldb::Options options;
  options.create_if_missing = create;
  options.paranoid_checks = true;                 // or a damaged log is dropped without a word
  options.compression = leveldb::kNoCompression;  // some builds of Caffe cannot read Snappy
  options.block_size = size_t{64} << 10;
  options.max_open_files = 100;
  leveldb::DB* raw = nullptr;
  const leveldb::Status status = leveldb::DB::Open(options, folder, &raw);
  require(!status.ToString().ends_with(std::string("LOCK: ") + std::strerror(EAGAIN)),
          "another process has it open, and a LevelDB admits only one; for several, use LMDB");
  check(status);
  return std::unique_ptr<leveldb::DB>(raw);
}

// Whether a file in LevelDB's log format ends where a write did. Each block of it holds pieces: a
// checksum, a length, a kind, and the bytes.
bool is_whole_log(const std::filesystem::path& path) {
  constexpr int64_t kBlock = 32768, kHeader = 7;
  enum Kind { kNone, kWhole, kFirst, kMiddle, kLast };
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const int64_t size = file.tellg();
  int64_t at = 0;
  uint8_t header[kHeader] = {0, 0, 0, 0, 0, 0, kWhole};
  while (at < size) {
    if (kBlock - at % kBlock < kHeader) at += kBlock - at % kBlock;
    file.seekg(at).read(reinterpret_cast<char*>(header), kHeader);
    if (!file || header[6] == kNone) return false;
    at += kHeader + header[4] + 256 * header[5];
  }
  return at == size && (header[6] == kWhole || header[6] == kLast);
}

// LevelDB takes a cut in its log or its manifest for a write that never finished. On opening it
// drops those records without a word, and deletes the evidence.
void require_whole_logs(const std::string& folder) {
  bool has_log = false;
  std::error_code error;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = path.filename();
    const bool log =
        name.ends_with(".log") && name.find_first_not_of("0123456789") == name.size() - 4;
    has_log |= log;
    require(
        !(log || name.starts_with("MANIFEST-")) || is_whole_log(path),
        "{} is cut short or unreadable, so records are missing; copy or convert the database again",
        name);
  }
  require(!error, "cannot read the folder: {}", error.message());
  require(has_log,
          "it has no .log file, in which LevelDB keeps the last records; copy the database again, "
          "or if that file was empty, make an empty 0.log");
}

leveldb::ReadOptions checked_reads() {
  leveldb::ReadOptions options;
  options.verify_checksums = true;
  return options;
}

// LevelDB keeps no count and has no access by position, so opening reads through it for the keys.
class LevelReader : public Database {
 public:
  explicit LevelReader(const std::string& folder) : database_(open_folder(folder, false)) {
    const std::unique_ptr<leveldb::Iterator> entry(database_->NewIterator(checked_reads()));
    for (entry->SeekToFirst(); entry->Valid(); entry->Next()) {
      keys_.push_back(entry->key().ToString());
    }
    check(entry->status());
  }

  int64_t size() const override { return static_cast<int64_t>(keys_.size()); }
  std::string_view key(int64_t index) const override { return keys_[index]; }
  std::string_view value(int64_t index, std::string& scratch) const override {
    check(database_->Get(checked_reads(), keys_[index], &scratch));
    return scratch;
  }

 private:
  std::unique_ptr<leveldb::DB> database_;
  std::vector<std::string> keys_;
};

class LevelStore : public DatabaseWriter::Store {
 public:
  explicit LevelStore(const std::string& folder)
      : folder_(folder), database_(open_folder(folder, true)) {}

  void commit(const DatabaseWriter::Entries& entries) override {
    leveldb::WriteBatch batch;
    for (const auto& [key, value] : entries) batch.Put(key, value);
    leveldb::WriteOptions options;
    options.sync = true;
    check(database_->Write(options, &batch));
  }

  // Opening moves the log's records into a table, where any cut shows, even one between two writes.
  // Unlike CompactRange(), it reports failure.
  void finish() override {
    database_.reset();
    database_ = open_folder(folder_, false);
  }

 private:
  std::string folder_;
  std::unique_ptr<leveldb::DB> database_;
};

}  // namespace

std::shared_ptr<const Database> open_leveldb(const std::string& folder) {
  require_whole_logs(folder);
  return std::make_shared<LevelReader>(folder);
}

std::unique_ptr<DatabaseWriter::Store> create_leveldb(const std::string& folder) {
  return std::make_unique<LevelStore>(folder);
}

}  // namespace cortado::data
#else
namespace cortado::data {

constexpr const char* kMissing = "this build has no LevelDB; install libleveldb-dev and rebuild";

std::shared_ptr<const Database> open_leveldb(const std::string& /*folder*/) {
  throw Error(kMissing);
}

std::unique_ptr<DatabaseWriter::Store> create_leveldb(const std::string& /*folder*/) {
  throw Error(kMissing);
}

}  // namespace cortado::data
#endif
