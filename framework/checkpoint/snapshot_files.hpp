// The snapshots that lie in a folder, and the one to resume from.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace cortado::framework {

struct SnapshotFile {
  int64_t iteration = 0;
  std::string path;
  enum Kind { weights, state, abandoned } kind = weights;  // the last: half written by a killed run
};

// The files of snapshots with this prefix, latest iteration first. None if the folder is
// unreadable.
std::vector<SnapshotFile> snapshot_files(const std::string& prefix);

// The state of the latest iteration that is whole, as are its weights, among the snapshots with
// this prefix. Warns of those that it passes over, and removes what killed runs left half written.
// Throws if there are states but none is whole, or if they are of two runs.
std::optional<std::string> newest_whole_snapshot(const std::string& prefix);

}  // namespace cortado::framework
