#include "framework/checkpoint/snapshot_prefix.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>

#include "data/files.hpp"
#include "framework/checkpoint/snapshot_files.hpp"
#include "framework/log.hpp"

namespace cortado::framework {

namespace fs = std::filesystem;

// The system drops the lock when the process ends, however it does. Solvers of one process share
// it, since a notebook keeps old ones alive, and the last to claim the prefix has its files.
struct SnapshotPrefix::Lock {
  Lock(std::string file, const std::string& prefix) : path(std::move(file)) {
    // The holder removes the file, so one that was opened just before then locks nothing.
    for (struct stat status = {}; status.st_nlink == 0;) {
      if (descriptor >= 0) close(descriptor);
      descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
      require(descriptor >= 0, "cannot write the snapshots {}_iter_*: {}; change snapshot_prefix",
              prefix, std::strerror(errno));
      // A file system with no locks gives another error, and the run goes on without one.
      if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        close(descriptor);
        fail(
            "another run is writing the snapshots {}_iter_*; wait for it, or give this one a "
            "prefix of its own with -set snapshot_prefix=NAME",
            prefix);
      }
      if (fstat(descriptor, &status) != 0) break;
    }
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    if (getpid() == owner) unlink(path.c_str());
    close(descriptor);
  }

  const std::string path;
  const pid_t owner = getpid();
  int descriptor = -1;
  std::atomic<int64_t> claims = 0;
};

SnapshotPrefix::SnapshotPrefix(std::string prefix, WeightFormat format)
    : prefix_(std::move(prefix)), format_(format) {}

std::string SnapshotPrefix::path(int64_t iteration, const char* kind) const {
  return fmt::format("{}_iter_{}.{}{}", prefix_, iteration, kind,
                     format_ == WeightFormat::hdf5 ? ".h5" : "");
}

void SnapshotPrefix::lock() {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<Lock>> held;
  if (lock_) return;
  const fs::path start = fs::absolute(prefix_ + "_iter");
  std::error_code error;
  fs::create_directories(start.parent_path(), error);
  require(!error, "cannot make the folder {}: {}; change snapshot_prefix",
          start.parent_path().string(), error.message());
  const std::string file =
      fs::canonical(start.parent_path()) / ("." + start.filename().string() + ".lock");
  const std::lock_guard guard(mutex);
  std::erase_if(held, [](const auto& entry) { return entry.second.expired(); });
  lock_ = held[file].lock();
  if (!lock_) held[file] = lock_ = std::make_shared<Lock>(file, prefix_);
}

std::optional<std::string> SnapshotPrefix::input_at(const std::string& path) const {
  std::error_code absent;
  for (const std::string& input : inputs_) {
    if (fs::equivalent(path, input, absent)) return input;
  }
  return std::nullopt;
}

std::optional<std::string> SnapshotPrefix::input_in_the_way(int64_t iteration) const {
  return input_at(weights_path(iteration));
}

void SnapshotPrefix::continue_from(const std::string& state) {
  std::error_code absent;
  claim_.reset();
  first_foreign_ = 0;
  for (const SnapshotFile& file : snapshot_files(prefix_)) {
    if (fs::equivalent(file.path, state, absent)) first_foreign_ = file.iteration + 1;
  }
}

void SnapshotPrefix::claim() {
  lock();
  if (claim_ == lock_->claims) return;
  move_aside(claim_ ? 0 : first_foreign_);
  claim_ = ++lock_->claims;
}

void SnapshotPrefix::require_no_input_at(int64_t iteration) const {
  const std::optional<std::string> input = input_in_the_way(iteration);
  require(!input,
          "the snapshot {} would overwrite the starting weights {}; give this run a prefix of "
          "its own with -set snapshot_prefix=NAME",
          weights_path(iteration), input.value_or(""));
}

void SnapshotPrefix::make_room(int64_t iteration) {
  require_no_input_at(iteration);
  claim();
  if (data::path_exists(weights_path(iteration)) || data::path_exists(state_path(iteration)))
    move_aside(iteration);
}

void SnapshotPrefix::move_aside(int64_t from_iteration) const {
  std::vector<SnapshotFile> files = snapshot_files(prefix_);
  std::erase_if(files, [&](const SnapshotFile& file) { return file.iteration < from_iteration; });
  if (std::ranges::all_of(
          files, [&](const SnapshotFile& file) { return input_at(file.path).has_value(); }))
    return;
  std::string folder;
  for (int number = 1; folder.empty() || data::path_exists(folder); ++number)
    folder = fmt::format("{}_earlier_{}", prefix_, number);
  // The oldest go first, so that a move that is cut short leaves the newest to resume from.
  std::ranges::reverse(files);
  try {
    fs::create_directory(folder);
    for (const SnapshotFile& file : files) {
      const fs::path target = folder / fs::path(file.path).filename();
      if (input_at(file.path)) {
        fs::copy_file(file.path, target);  // its state needs it beside it
      } else {
        fs::rename(file.path, target);
      }
    }
  } catch (const fs::filesystem_error& error) {
    fail("cannot move the earlier snapshots {}_iter_* to {}: {}; change snapshot_prefix", prefix_,
         folder, error.code().message());
  }
  log_warning(fmt::format("Moved {} files of earlier snapshots to {}/", files.size(), folder));
}

}  // namespace cortado::framework
