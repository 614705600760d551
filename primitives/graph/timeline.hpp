// What runs, and how many bytes are live, when some of a program's values are dropped and made
// again. The planner tries every value many times, so a trial costs only as much as it changes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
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
  struct Node {
    // A write that is not a value's first counts as a read: the value must be there. No value is
    // listed twice.
    std::vector<int> reads;
    std::vector<int> writes;
    size_t workspace_bytes = 0;
    double repeat_seconds = 0;
    int deadline = -1;  // the last node before which it can be repeated
  };

  Timeline(std::vector<Node> nodes, std::vector<Value> values);

  void set_dropped(int value, bool dropped);
  bool is_dropped(int value) const { return dropped_[value]; }
  // True if the value's first copy cannot serve in this node's turn.
  bool is_gone(int value, int turn) const {
    return dropped_[value] && turn > values_[value].last_kept;
  }
  // A node's turn: the repeats that it needs, in order, and then itself.
  const std::vector<int>& turn(int node) const { return turns_[node]; }

  // SIZE_MAX if a repeat misses its deadline.
  size_t peak() const { return spans_[1].late ? SIZE_MAX : static_cast<size_t>(spans_[1].peak); }
  double added_seconds() const { return spans_[1].added_seconds; }

 private:
  using Moment = std::pair<int, int>;  // a turn, and a place in it
  enum class Use { makes, reads };
  // Of consecutive turns. Bytes are counted from those that are live at the start.
  struct Span {
    int64_t growth = 0;
    int64_t peak = 0;
    double added_seconds = 0;
    bool late = false;
  };

  void add_run(int node, int turn);
  std::set<int> used_in(int turn) const;
  void replan(int turn);
  void measure(int turn);
  void settle();

  std::vector<Node> nodes_;
  std::vector<Value> values_;
  std::vector<bool> dropped_;
  std::vector<std::vector<int>> turns_;
  std::vector<std::map<Moment, Use>> uses_;  // by value. A copy lives up to its last use
  std::vector<Span> spans_;  // a binary tree from index 1, whose leaves are the turns
  std::set<int> to_replan_;
  std::set<int> to_measure_;
};

}  // namespace cortado
