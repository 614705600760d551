// Writes a run's snapshots while it trains on. Rank 0 alone touches files, but all ranks make the
// same calls.
#pragma once

#include <future>

#include "framework/checkpoint/snapshot_prefix.hpp"
#include "framework/checkpoint/solver_state.hpp"
#include "framework/train/run.hpp"

namespace cortado::framework {

// What the run's recurrent layers carry on this rank, by the names that solver states give it.
std::map<std::string, std::shared_ptr<Storage>> carried_states(Run& run);

class Snapshots {
 public:
  // Throws if the settings ask for snapshots that cannot be written.
  explicit Snapshots(Run& run);

  // Takes the prefix, and moves other runs' snapshots aside. Throws first if a snapshot that is due
  // by iteration `end`, or at it if `one_at_end`, would replace an input.
  void claim(int64_t end, bool one_at_end);
  // Whether a snapshot now would replace an input.
  bool blocked();
  // Whether the present iteration has its snapshot.
  bool saved() const { return saved_iteration == run_.iteration; }

  // Queues a copy within the device, and leaves the rest to a thread. Returns the state's path.
  std::string begin();
  // Has that thread copy the present iteration's snapshot to the file of the best weights.
  void keep_as_best();
  // Waits until that thread's lines are in the log, so that later ones follow them.
  void wait_for_log() const;
  // Both throw what the thread threw. The first waits for it.
  void finish();
  void finish_if_written();

  SnapshotPrefix prefix;
  std::vector<FirstWeights> first_weights;
  int64_t saved_iteration = -1;

 private:
  void require_possible() const;
  void require_outside_inputs() const;
  // After a resume, brings the copies of the best and the last weights up to date.
  void mend_copies();
  void prune(int64_t newest, int64_t best) const;
  std::map<std::string, Array> gather_carried();
  // The thread's work. `state` has what the host knew when the copy was queued.
  void write(SolverState state, proto::Model model, const WeightAverage* average,
             std::promise<void> logged);

  Run& run_;
  std::optional<proto::Model> model_;
  Storage copy_;
  Stream stream_;
  std::future<void> logged_;
  std::future<void> writing_;  // last, so that its thread ends before the rest goes
};

}  // namespace cortado::framework
