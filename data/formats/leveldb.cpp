#include "data/formats/database.hpp"
#include "data/require.hpp"

#ifdef CORTADO_WITH_LEVELDB
#include <leveldb/db.h>
#include <leveldb/write_batch.h>

#include <cerrno>
#include <cstring>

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

  // LevelDB takes a log that is cut short for a write that never finished, and drops its records.
  // Opening moves them into a table, where a cut shows. Unlike CompactRange(), it reports failure.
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
