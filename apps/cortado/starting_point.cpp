#include "apps/cortado/starting_point.hpp"

#include <cstdint>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "apps/cortado/setup.hpp"
#include "framework/log.hpp"
#include "framework/checkpoint/snapshot_files.hpp"
#include "framework/spelling.hpp"

namespace cortado::app {

using namespace framework;

namespace {

// The existing files that the solver's schedule writes anew, from its present iteration on.
std::vector<std::string> files_to_be_replaced(const Solver& solver, bool resumed) {
  const proto::SolverParameter& s = solver.settings();
  const bool hdf5 = s.snapshot_format() == proto::SolverParameter::HDF5;
  std::vector<std::string> paths;
  for (const SnapshotFile& file : snapshot_files(s.snapshot_prefix())) {
    const int64_t t = file.iteration;
    if (t > s.max_iter() || (resumed && t <= solver.iteration())) continue;
    const bool due = (t > 0 && s.snapshot() > 0 && t % s.snapshot() == 0) ||
                     (t == s.max_iter() && s.snapshot_after_train());
    if (due && file.path.ends_with(".h5") == hdf5) paths.push_back(file.path);
  }
  return paths;
}

void check_replacements(const std::vector<std::string>& replaced,
                        const std::vector<std::string>& weights) {
  std::error_code absent;
  for (const std::string& path : replaced) {
    for (const std::string& input : weights) {
      require(!std::filesystem::equivalent(path, input, absent),
              "the snapshot {} would overwrite the starting weights {}; give this run a prefix of "
              "its own with -set snapshot_prefix=NAME",
              path, input);
    }
  }
  if (replaced.empty()) return;
  log_warning(fmt::format("This run will replace {}; to keep them, change snapshot_prefix",
                          join(replaced, 4)));
}

}  // namespace

void set_starting_point(Solver& solver, const NetFlags& flags) {
  const proto::SolverParameter& settings = solver.settings();
  Ranks& ranks = solver.runtime().ranks();
  std::string listed = flags.weights;
  if (listed.empty()) {
    for (const std::string& item : settings.weights()) listed += item + ",";
  }
  const std::vector<std::string> weights = split_commas(listed);
  std::string snapshot = flags.snapshot;
  ranks.together([&] {
    if (!flags.resume || ranks.rank() > 0) return;
    snapshot = newest_whole_snapshot(settings.snapshot_prefix()).value_or("");
    if (snapshot.empty()) log_info("There is no snapshot to resume from, so the run starts afresh");
  });
  const std::string first_ranks = ranks.gather(snapshot)[0];
  if (flags.resume) snapshot = first_ranks;
  ranks.together([&] {
    if (!snapshot.empty()) {
      solver.restore(snapshot);
      require(solver.iteration() <= settings.max_iter(),
              "{} is at iteration {}, past this run's end at {}; raise max_iter or epochs, name an "
              "earlier state with -snapshot, or change snapshot_prefix to start a new run",
              snapshot, solver.iteration(), settings.max_iter());
      if (!weights.empty()) {
        log_info(fmt::format("Not loading {}: the snapshot has its own weights", join(weights)));
      }
    } else if (!weights.empty()) {
      solver.load_weights(weights);
    }
    if (ranks.rank() > 0) return;
    check_replacements(files_to_be_replaced(solver, !snapshot.empty()), weights);
  });
}

}  // namespace cortado::app
