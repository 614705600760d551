#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/databases/database.hpp"
#include "data/formats/safetensors.hpp"

namespace cortado::data {

namespace fs = std::filesystem;

// The folder while it is being filled. It holds a mark, which is locked while its writer lives.
class DatabaseWriter::Draft {
 public:
  explicit Draft(std::string folder)
      : folder_(std::move(folder)), mark_(folder_ + kUnfinishedMark) {
    const bool fresh = mkdir(folder_.c_str(), 0777) == 0;
    require(fresh || errno == EEXIST, "cannot create {}: {}", folder_, std::strerror(errno));
    lock_.reset(std::fopen(mark_.c_str(), fresh ? "we" : "r+e"));
    require(lock_ || !fresh, "cannot write {}: {}", mark_, std::strerror(errno));
    const bool locked = lock_ && flock(fileno(lock_.get()), LOCK_EX | LOCK_NB) == 0;
    require(locked || !lock_ || errno != EWOULDBLOCK,
            "another conversion is writing {}; wait for it, or choose another name", folder_);
    // Its writer may have finished just before the lock was taken.
    require(fresh || (locked && path_exists(mark_)),
            "{} exists already; remove it or choose another name", folder_);
    std::error_code error;
    for (const fs::path& left : fs::directory_iterator(folder_, error)) {
      if (!error && left != mark_) fs::remove(left, error);
    }
    require(!error, "cannot clear the unfinished database {}: {}", folder_, error.message());
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    std::error_code ignored;
    if (lock_) fs::remove_all(folder_, ignored);
  }

  void finish() {
    require(std::remove(mark_.c_str()) == 0, "cannot remove {}: {}", mark_, std::strerror(errno));
    lock_.reset();
  }

 private:
  std::string folder_, mark_;
  std::unique_ptr<FILE, int (*)(FILE*)> lock_{nullptr, std::fclose};
};

DatabaseWriter::DatabaseWriter(std::string folder, Backend backend)
    : folder_(std::move(folder)), draft_(std::make_unique<Draft>(folder_)) {
  store_ = within(folder_, [&] {
    return backend == Backend::lmdb ? create_lmdb(folder_) : create_leveldb(folder_);
  });
}

DatabaseWriter::~DatabaseWriter() = default;

void DatabaseWriter::name_classes(const std::vector<std::string>& names) {
  if (!names.empty()) write_file(folder_ + kClassNamesFile, to_json_list(names) + "\n");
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
  draft_->finish();
}

void DatabaseWriter::commit() {
  within(folder_, [&] { store_->commit(pending_); });
  pending_.clear();
  pending_bytes_ = 0;
}

}  // namespace cortado::data
