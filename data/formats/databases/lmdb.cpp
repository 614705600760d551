#include <lmdb.h>

#include <filesystem>

#include "cortado/require.hpp"
#include "data/formats/databases/database.hpp"

namespace cortado::data {
namespace {

using Environment = std::unique_ptr<MDB_env, void (*)(MDB_env*)>;
using Transaction = std::unique_ptr<MDB_txn, void (*)(MDB_txn*)>;

void check(int status) {
  if (status != MDB_SUCCESS) fail("LMDB reports: {}", mdb_strerror(status));
}

// LMDB's locks need a writable file, a file system that has locks, and process IDs that differ even
// between containers. A writer has its folder to itself, and a reader checks for changes instead.
Environment open_environment(const std::string& folder, unsigned flags) {
  MDB_env* raw = nullptr;
  check(mdb_env_create(&raw));
  Environment environment(raw, mdb_env_close);
  // A reader maps what the file holds, not the terabyte that its writer may have reserved.
  if ((flags & MDB_RDONLY) != 0) check(mdb_env_set_mapsize(raw, size_t{1} << 20));
  check(mdb_env_open(raw, folder.c_str(), flags | MDB_NOLOCK, 0664));
  return environment;
}

Transaction begin(MDB_env* environment, unsigned flags, MDB_dbi& table) {
  MDB_txn* raw = nullptr;
  check(mdb_txn_begin(environment, nullptr, flags, &raw));
  Transaction transaction(raw, mdb_txn_abort);
  check(mdb_dbi_open(raw, nullptr, 0, &table));
  return transaction;
}

std::string_view view(const MDB_val& value) {
  return {static_cast<const char*>(value.mv_data), value.mv_size};
}

// One read transaction stays open, which keeps the index's pointers into the mapped file valid.
class LmdbReader : public Database {
 public:
  explicit LmdbReader(const std::string& folder)
      : environment_(open_environment(folder, MDB_RDONLY | MDB_NOTLS)) {
    MDB_envinfo info;
    MDB_stat stat;
    check(mdb_env_info(environment_.get(), &info));
    check(mdb_env_stat(environment_.get(), &stat));
    // Touching a mapped page past the end of the file would kill the process.
    const size_t needed = (info.me_last_pgno + 1) * stat.ms_psize;
    const size_t found = std::filesystem::file_size(folder + "/data.mdb");
    require(found >= needed, "data.mdb is cut short: it has {} of {} bytes", found, needed);

    MDB_dbi table = 0;
    transaction_ = begin(environment_.get(), MDB_RDONLY, table);
    MDB_cursor* raw = nullptr;
    check(mdb_cursor_open(transaction_.get(), table, &raw));
    const std::unique_ptr<MDB_cursor, void (*)(MDB_cursor*)> cursor(raw, mdb_cursor_close);
    MDB_val key, value;
    int status = 0;
    while ((status = mdb_cursor_get(raw, &key, &value, MDB_NEXT)) == MDB_SUCCESS) {
      entries_.emplace_back(view(key), view(value));
    }
    if (status != MDB_NOTFOUND) check(status);
    require_unchanged();
  }

  int64_t size() const override { return static_cast<int64_t>(entries_.size()); }
  std::string_view key(int64_t index) const override { return entries_[index].first; }
  std::string_view value(int64_t index, std::string& /*scratch*/) const override {
    require_unchanged();
    return entries_[index].second;
  }

 private:
  void require_unchanged() const {
    MDB_envinfo info;
    check(mdb_env_info(environment_.get(), &info));
    require(info.me_last_txnid == mdb_txn_id(transaction_.get()),
            "another program is writing to the database; let it finish, or read a copy");
  }

  Environment environment_;
  Transaction transaction_{nullptr, mdb_txn_abort};
  std::vector<std::pair<std::string_view, std::string_view>> entries_;
};

class LmdbStore : public DatabaseWriter::Store {
 public:
  explicit LmdbStore(const std::string& folder) : environment_(open_environment(folder, 0)) {}

  void commit(const DatabaseWriter::Entries& entries) override {
    int status = 0;
    while ((status = try_commit(entries)) == MDB_MAP_FULL) {
      MDB_envinfo info;
      check(mdb_env_info(environment_.get(), &info));
      check(mdb_env_set_mapsize(environment_.get(), 4 * info.me_mapsize));
    }
    check(status);
  }

 private:
  int try_commit(const DatabaseWriter::Entries& entries) {
    MDB_dbi table = 0;
    Transaction transaction = begin(environment_.get(), 0, table);
    for (const auto& entry : entries) {
      MDB_val key{entry.first.size(), const_cast<char*>(entry.first.data())};
      MDB_val value{entry.second.size(), const_cast<char*>(entry.second.data())};
      if (const int status = mdb_put(transaction.get(), table, &key, &value, 0)) return status;
    }
    return mdb_txn_commit(transaction.release());
  }

  Environment environment_;
};

}  // namespace

std::shared_ptr<const Database> open_lmdb(const std::string& folder) {
  return std::make_shared<LmdbReader>(folder);
}

std::unique_ptr<DatabaseWriter::Store> create_lmdb(const std::string& folder) {
  return std::make_unique<LmdbStore>(folder);
}

}  // namespace cortado::data
