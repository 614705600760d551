// What runs, and how many bytes are live, when some of a program's values are dropped and made
// again. The planner tries every value many times, so a trial costs only as much as it changes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <vector>

namespace cortado {

class Timeline {
 public:
  // A virtual buffer. Nodes and values are known by their numbers.
  struct Value {
    size_t bytes = 0;
    bool kept = false;
    int writer = 0;
    int last_kept = 0;  // if it is dropped, the last node that its first copy serves
  };
  struct Work {
    // A write that is not a value's first counts as a read: the value must be there. No value is
    // listed twice.
    std::vector<int> reads;
    std::vector<int> writes;
    size_t workspace_bytes = 0;
    double recompute_seconds = 0;
    int deadline = -1;  // the last node before which it can be recomputed
  };

  // A trial costs as much as the chains of recomputations that it moves. All that a chain makes is
  // live at its end, so the least memory takes chains of about the square root of the program's
  // length.
  static constexpr size_t kLongestChain = 64;

  Timeline(std::vector<Work> nodes, std::vector<Value> values);

  void set_dropped(int value, bool dropped);
  bool is_dropped(int value) const { return dropped_[value]; }
  // True if the value's first copy cannot serve in this node's turn.
  bool is_gone(int value, int turn) const {
    return dropped_[value] && turn > values_[value].last_kept;
  }
  // What must run again in a node's turn, before the node itself.
  const std::vector<int>& recomputations(int turn) const { return recomputations_[turn]; }

  // SIZE_MAX if a recomputation misses its deadline, or a turn has over kLongestChain of them.
  size_t peak() const {
    return spans_[1].impossible ? SIZE_MAX : static_cast<size_t>(spans_[1].peak);
  }
  double added_seconds() const { return spans_[1].added_seconds; }

 private:
  static constexpr int kOwnPlace = INT32_MAX;  // a turn's own node comes after its recomputations
  struct Use {
    int turn;
    int place;
    bool makes;  // a new copy, which lives up to the last use before the next one
  };
  using Uses = std::vector<Use>;
  // What replanning a turn does to one value.
  struct Change {
    bool was_used = false;  // by the turn's recomputations
    bool is_used = false;
    bool was_carried_in = false;
  };
  // Of consecutive turns. Bytes are counted from those that are live at the start.
  struct Span {
    int64_t growth = 0;
    int64_t peak = 0;
    double added_seconds = 0;
    bool impossible = false;
  };

  Uses::iterator use_from(int value, int turn, int place = 0);
  bool is_carried_in(int value, int turn, int place = 0);
  Change& change_of(int value, int turn);
  void make_inputs(int node, int turn);
  void replan(int turn);
  void measure(int turn);

  std::vector<Work> nodes_;
  std::vector<Value> values_;
  std::vector<bool> dropped_;
  std::vector<std::vector<int>> recomputations_;  // by turn
  std::vector<Uses> uses_;                        // by value, in order
  std::vector<Span> spans_;  // a binary tree from index 1, whose leaves are the turns
  // The work in hand.
  std::set<int> to_replan_;
  std::vector<int> to_measure_;
  std::vector<int> changed_;
  std::vector<Change> changes_;  // by value
};

}  // namespace cortado
