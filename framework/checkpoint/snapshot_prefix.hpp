// A run's hold on its snapshot prefix. One live run has a prefix at a time, the files under it are
// all that run's, and no file is ever written over: what is in the way moves to PREFIX_earlier_N/.
#pragma once

#include <cstdint>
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
  // The run goes on from this state. If that has the prefix, the snapshots up to it are the run's.
  void continue_from(const std::string& state);
  // Locks, and moves other runs' snapshots aside.
  void claim();
  // The same, and moves any snapshot of this iteration aside too.
  void make_room(int64_t iteration);

 private:
  struct Lock;

  std::string path(int64_t iteration, const char* kind) const;
  std::optional<std::string> input_at(const std::string& path) const;
  void move_aside(int64_t from_iteration) const;

  std::string prefix_;
  WeightFormat format_;
  std::vector<std::string> inputs_;
  std::shared_ptr<Lock> lock_;
  std::optional<int64_t> claim_;  // the lock's count of claims, as ours left it
  int64_t first_foreign_ = 0;     // snapshots from this iteration on are another run's
};

}  // namespace cortado::framework
