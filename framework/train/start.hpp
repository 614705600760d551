// Where a run begins: from its fillers, from weights, or from a snapshot.
#pragma once

#include "framework/train/snapshots.hpp"

namespace cortado::framework {

// All ranks call it together.
void go_to_start(Run& run, Snapshots& snapshots, const Start& start);

// These two call no collective.
LoadReport fine_tune(Run& run, Snapshots& snapshots, const std::vector<std::string>& paths);
// Throws if the snapshot's run did not begin from `weights`, unless those are empty.
void restore_state(Run& run, Snapshots& snapshots, const std::string& path,
                   const std::vector<std::string>& weights = {});

}  // namespace cortado::framework
