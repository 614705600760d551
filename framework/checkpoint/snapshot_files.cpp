#include "framework/checkpoint/snapshot_files.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <climits>
#include <csignal>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <tuple>

#include "data/outputs.hpp"
#include "framework/log.hpp"
#include "framework/checkpoint/solver_state.hpp"

namespace cortado::framework {
namespace {

namespace fs = std::filesystem;

// Removes the number from the start of the text, and returns it, or -1.
int64_t take_number(std::string_view& text) {
  int64_t number = -1;
  text.remove_prefix(std::from_chars(text.data(), text.data() + text.size(), number).ptr -
                     text.data());
  return number;
}

// Whether this is the name of a file that was being written aside by a process that is gone.
bool is_abandoned(const fs::path& path) {
  const std::string suffix = path.stem().extension();
  if (path.extension() != ".partial" || suffix.empty()) return false;
  std::string_view digits = std::string_view(suffix).substr(1);
  const int64_t writer = take_number(digits);
  return writer > 0 && writer <= INT_MAX && digits.empty() &&
         kill(static_cast<pid_t>(writer), 0) != 0 && errno == ESRCH;
}

// The files of snapshots, and those that are abandoned.
std::vector<SnapshotFile> scan(const std::string& prefix, std::error_code& error) {
  const fs::path start = prefix + "_iter_";
  const std::string stem = start.filename();
  std::vector<SnapshotFile> files;
  const fs::path folder = start.has_parent_path() ? start.parent_path() : ".";
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(stem)) continue;
    std::string_view rest = std::string_view(name).substr(stem.size());
    const int64_t iteration = take_number(rest);
    if (iteration < 0) continue;
    const std::string path = fs::path(start).replace_filename(name);
    if (rest.ends_with(".h5")) rest.remove_suffix(3);
    if (rest == ".caffemodel") files.push_back({iteration, path, SnapshotFile::weights});
    if (rest == ".solverstate") files.push_back({iteration, path, SnapshotFile::state});
    if (is_abandoned(path)) files.push_back({iteration, path, SnapshotFile::abandoned});
  }
  std::sort(files.begin(), files.end(), [](const SnapshotFile& a, const SnapshotFile& b) {
    return std::tie(a.iteration, a.path) > std::tie(b.iteration, b.path);
  });
  return files;
}

void warn_of_a_later_run(const SnapshotFile& chosen, const std::vector<SnapshotFile>& states) {
  std::error_code ignored;
  const auto written = fs::last_write_time(chosen.path, ignored);
  for (const SnapshotFile& state : states) {
    if (state.iteration < chosen.iteration && fs::last_write_time(state.path, ignored) > written) {
      log_warning(fmt::format(
          "{0} was written after {1}, so two runs may have shared this prefix. To continue the "
          "later one, give -snapshot {0} in place of -resume",
          state.path, chosen.path));
      return;
    }
  }
}

}  // namespace

std::vector<SnapshotFile> snapshot_files(const std::string& prefix) {
  std::error_code ignored;
  std::vector<SnapshotFile> files = scan(prefix, ignored);
  std::erase_if(files,
                [](const SnapshotFile& file) { return file.kind == SnapshotFile::abandoned; });
  return files;
}

std::optional<std::string> newest_whole_snapshot(const std::string& prefix) {
  std::error_code error, ignored;
  std::vector<SnapshotFile> states;
  for (const SnapshotFile& file : scan(prefix, error)) {
    data::require_not_output(file.path);  // or it would count as damaged below
    if (file.kind == SnapshotFile::state) states.push_back(file);
    if (file.kind == SnapshotFile::abandoned) fs::remove(file.path, ignored);
  }
  require(!error, "cannot look for snapshots {}_iter_*: {}", prefix, error.message());
  for (const SnapshotFile& state : states) {
    try {
      weights_of(read_solver_state(state.path), state.path);
      warn_of_a_later_run(state, states);
      return state.path;
    } catch (const LaterVersion&) {
      throw;
    } catch (const Error& damage) {
      log_warning(fmt::format("Passing over a snapshot: {}", damage.what()));
    }
  }
  require(
      states.empty(),
      "none of the snapshots {}_iter_* is whole, and a fresh start would overwrite what is left "
      "of them; change snapshot_prefix and give a .caffemodel to -weights, or remove them",
      prefix);
  return std::nullopt;
}

}  // namespace cortado::framework
