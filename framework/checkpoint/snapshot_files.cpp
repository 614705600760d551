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
#include "framework/checkpoint/solver_state.hpp"
#include "framework/log.hpp"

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

// An earlier release let two runs share a prefix, and so does a user who copies files in. A copied
// folder has its times in any order, so those alone prove little.
void require_one_run(const SnapshotFile& chosen, const SolverState& state,
                     const std::vector<SnapshotFile>& states) {
  constexpr std::chrono::seconds kCopying(2);
  std::error_code ignored;
  const auto written = [&](const SnapshotFile& file) {
    return fs::last_write_time(file.path, ignored);
  };
  const SnapshotFile last = std::ranges::max(states, {}, written);
  if (last.iteration >= chosen.iteration) return;
  SolverState other;
  try {
    other = read_solver_state(last.path);
  } catch (const Error&) {
    return;
  }
  const bool both_guarded = state.first_weights && other.first_weights;
  if (other.seed == state.seed && other.type == state.type &&
      (both_guarded || written(last) < written(chosen) + kCopying))
    return;
  fail(
      "{0} was written after {1}, so two runs have shared this prefix. Give -snapshot {0} "
      "or -snapshot {1} in place of -resume",
      last.path, chosen.path);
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
  for (const SnapshotFile& file : states) {
    SolverState state;
    try {
      state = read_solver_state(file.path);
      weights_of(state, file.path);
    } catch (const LaterVersion&) {
      throw;
    } catch (const Error& damage) {
      log_warning(fmt::format("Passing over a snapshot: {}", damage.what()));
      continue;
    }
    require_one_run(file, state, states);
    return file.path;
  }
  require(states.empty(),
          "none of the snapshots {}_iter_* is whole; leave out -resume to start afresh, from a "
          ".caffemodel with -weights if one is left",
          prefix);
  return std::nullopt;
}

}  // namespace cortado::framework
