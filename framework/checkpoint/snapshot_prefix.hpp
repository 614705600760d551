// A run's hold on its snapshot prefix. One live run has a prefix at a time, the files under it are
// all that run's, and no file is ever written over: what is in the way moves to PREFIX_earlier_N/.
//
// Some files, such as best.caffemodel, are copies of a snapshot's weights. A copy is replaced only
// while it is known to be one, and moves aside with its snapshot.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "framework/weights.hpp"

namespace cortado::framework {

class SnapshotPrefix {
 public:
  SnapshotPrefix(std::string prefix, WeightFormat format);

  WeightFormat format() const { return format_; }
  std::string weights_path(int64_t iteration) const { return path(iteration, "caffemodel"); }
  std::string state_path(int64_t iteration) const { return path(iteration, "solverstate"); }

  // Makes the folder, and takes the prefix until this object goes. Throws if another process has
  // it.
  void lock();
  // A file that the run reads, which must stay where it is.
  void keep(const std::string& input) { inputs_.push_back(input); }
  // The first of those that a snapshot at this iteration would replace.
  std::optional<std::string> input_in_the_way(int64_t iteration) const;
  void require_no_input_at(int64_t iteration) const;
  // The run is going to keep a copy of some snapshot's weights here.
  void add_copy(const std::string& path);
  // The run goes on from this state. If that has the prefix, the snapshots up to it are the run's.
  void continue_from(const std::string& state);
  // Locks, and moves other runs' snapshots aside.
  void claim();
  // The same, and moves any snapshot of this iteration aside too.
  void make_room(int64_t iteration);

  // These two need the claim. One thread may call them while another calls the const functions.
  void write_copy(const std::string& path, int64_t iteration);
  // Deletes the snapshots up to `newest` that are whole and have this seed, apart from the last
  // `count`, the one at `spared` and any input.
  void prune(int64_t newest, int64_t count, int64_t spared, uint64_t seed) const;

 private:
  struct Lock;

  std::string path(int64_t iteration, const char* kind) const;
  std::optional<std::string> input_at(const std::string& path) const;
  // Moves the snapshots from this iteration on, and each copy that is not of an earlier one.
  void move_aside(int64_t from_iteration);
  void move_files(const std::vector<std::string>& files) const;

  std::string prefix_;
  WeightFormat format_;
  std::vector<std::string> inputs_;
  std::map<std::string, std::optional<uint32_t>> copies_;  // each with its checksum, if it is ours
  std::shared_ptr<Lock> lock_;
  std::optional<int64_t> claim_;  // the lock's count of claims, as ours left it
  int64_t first_foreign_ = 0;     // snapshots from this iteration on are another run's
};

}  // namespace cortado::framework
