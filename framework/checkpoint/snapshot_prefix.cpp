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
#include <mutex>

#include "data/files.hpp"
#include "framework/checkpoint/snapshot_files.hpp"
#include "framework/checkpoint/solver_state.hpp"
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

void SnapshotPrefix::add_copy(const std::string& path) {
  const auto resolved = [](const std::string& name) {
    std::error_code ignored;
    return fs::weakly_canonical(fs::absolute(name), ignored).string();
  };
  for (const auto& [other, checksum] : copies_)
    require(resolved(other) != resolved(path),
            "the best and the last weights would both go to {}; name one anew", path);
  require(!resolved(path).starts_with(resolved(prefix_ + "_iter_")),
          "{} is named as the snapshots are; name it anew", path);
  copies_[path];
}

void SnapshotPrefix::claim() {
  lock();
  if (claim_ == lock_->claims) return;
  for (const auto& [path, checksum] : copies_) {
    require(!input_at(path),
            "this run would overwrite its starting weights {}; start from a copy of them, or give "
            "the run a place of its own",
            path);
    require(!fs::is_directory(path), "cannot write weights to {}, which is a folder", path);
    std::error_code reported_below;
    fs::create_directories(fs::absolute(path).parent_path(), reported_below);
    data::require_writable(path);
  }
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

void SnapshotPrefix::write_copy(const std::string& path, int64_t iteration) {
  const std::string source = weights_path(iteration);
  const uint32_t checksum = data::file_checksum(source);
  if (data::path_exists(path)) {
    const uint32_t present = data::file_checksum(path);
    if (present == checksum) {
      copies_.at(path) = checksum;
      return;
    }
    if (present != copies_.at(path)) move_files({path});
  }
  data::replace_file(path, [&](const std::string& aside) {
    std::error_code error;
    fs::copy_file(source, aside, fs::copy_options::overwrite_existing, error);
    require(!error, "cannot write {}: {}", path, error.message());
  });
  copies_.at(path) = checksum;
}

void SnapshotPrefix::prune(int64_t newest, int64_t count, int64_t spared, uint64_t seed) const {
  for (const SnapshotFile& file : snapshot_files(prefix_)) {
    if (file.kind != SnapshotFile::state || file.iteration > newest || count-- > 0) continue;
    const std::string weights = weights_path(file.iteration);
    if (file.iteration == spared || input_at(weights)) continue;
    try {
      const SolverState state = read_solver_state(file.path);
      if (state.seed != seed || !fs::equivalent(weights_of(state, file.path), weights)) continue;
      fs::remove(file.path);
      fs::remove(weights);
    } catch (const std::exception& error) {
      log_warning(fmt::format("Leaving an old snapshot: {}", error.what()));
    }
  }
}

void SnapshotPrefix::move_aside(int64_t from_iteration) {
  const std::vector<SnapshotFile> all = snapshot_files(prefix_);
  // The oldest go first, so that a move that is cut short leaves the newest to resume from.
  std::vector<std::string> files;
  for (const SnapshotFile& file : all) {
    if (file.iteration >= from_iteration) files.insert(files.begin(), file.path);
  }
  for (auto& [path, ours] : copies_) {
    ours.reset();
    if (!data::path_exists(path)) continue;
    const uint32_t checksum = data::file_checksum(path);
    const auto source = std::ranges::find_if(all, [&](const SnapshotFile& file) {
      return file.kind == SnapshotFile::weights && data::file_checksum(file.path) == checksum;
    });
    if (source != all.end() && source->iteration < from_iteration) ours = checksum;
    // A resumed run leaves one whose snapshot is gone, until it has another to put there.
    if (from_iteration == 0 || (source != all.end() && !ours)) files.insert(files.begin(), path);
  }
  if (!std::ranges::all_of(files,
                           [&](const std::string& file) { return input_at(file).has_value(); }))
    move_files(files);
}

void SnapshotPrefix::move_files(const std::vector<std::string>& files) const {
  std::string folder;
  for (int number = 1; folder.empty() || data::path_exists(folder); ++number)
    folder = fmt::format("{}_earlier_{}", prefix_, number);
  try {
    fs::create_directory(folder);
    for (const std::string& file : files) {
      fs::path target = folder / fs::path(file).filename();
      while (fs::exists(target)) target.replace_filename("_" + target.filename().string());
      if (input_at(file)) {
        fs::copy_file(file, target);  // its state needs it beside it
      } else {
        fs::rename(file, target);
      }
    }
  } catch (const fs::filesystem_error& error) {
    fail("cannot move the earlier snapshots {}_iter_* to {}: {}; change snapshot_prefix", prefix_,
         folder, error.code().message());
  }
  log_warning(fmt::format("Moved {} files of earlier snapshots to {}/", files.size(), folder));
}

}  // namespace cortado::framework
