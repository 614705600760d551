// LMDB and LevelDB behind one interface.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace cortado::data {

enum class Backend { lmdb, leveldb };

// Each follows the name of a database's folder.
constexpr const char* kUnfinishedMark = "/UNFINISHED";
constexpr const char* kClassNamesFile = "/class_names.json";

// The entries in key order. Any number of threads may read at once.
class Database {
 public:
  virtual ~Database() = default;

  // Tells the kind from the folder's files. Both libraries allow one opening a process, so callers
  // share it.
  static std::shared_ptr<const Database> open(const std::string& folder);

  virtual int64_t size() const = 0;
  virtual std::string_view key(int64_t index) const = 0;
  // A view of the database's own memory, or of `scratch`.
  virtual std::string_view value(int64_t index, std::string& scratch) const = 0;
};

// Makes a new database. Its folder is removed again unless finish() is reached. If the process is
// killed, a mark stays in it: no reader takes the folder, and the next writer clears it.
class DatabaseWriter {
 public:
  using Entries = std::vector<std::pair<std::string, std::string>>;
  class Store {
   public:
    virtual ~Store() = default;
    virtual void commit(const Entries& entries) = 0;
    // After the last commit.
    virtual void finish() {}
  };

  // Throws if the folder exists, unless a killed writer left it.
  DatabaseWriter(std::string folder, Backend backend);
  DatabaseWriter(const DatabaseWriter&) = delete;
  DatabaseWriter& operator=(const DatabaseWriter&) = delete;
  ~DatabaseWriter();

  // Kept in a file beside the records, where Caffe does not look.
  void name_classes(const std::vector<std::string>& names);
  void put(std::string key, std::string value);
  void finish();

 private:
  class Draft;

  void commit();

  std::string folder_;
  std::unique_ptr<Draft> draft_;
  std::unique_ptr<Store> store_;
  Entries pending_;
  size_t pending_bytes_ = 0;
};

// The two kinds, for the functions above.
std::shared_ptr<const Database> open_lmdb(const std::string& folder);
std::shared_ptr<const Database> open_leveldb(const std::string& folder);
std::unique_ptr<DatabaseWriter::Store> create_lmdb(const std::string& folder);
std::unique_ptr<DatabaseWriter::Store> create_leveldb(const std::string& folder);

}  // namespace cortado::data
