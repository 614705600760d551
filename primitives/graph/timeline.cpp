#include "graph/timeline.hpp"

#include <algorithm>
#include <bit>
#include <iterator>

namespace cortado {

Timeline::Timeline(std::vector<Node> nodes, std::vector<Value> values)
    : nodes_(std::move(nodes)),
      values_(std::move(values)),
      dropped_(values_.size()),
      turns_(nodes_.size()),
      uses_(values_.size()),
      spans_(2 * std::bit_ceil(nodes_.size())) {
  for (int node = 0; node < std::ssize(nodes_); ++node) add_run(node, node);
  for (int node = 0; node < std::ssize(nodes_); ++node) measure(node);
}

void Timeline::set_dropped(int value, bool dropped) {
  dropped_[value] = dropped;
  // A repeat for another of the writer's outputs makes this one too.
  for (const int output : nodes_[values_[value].writer].writes) {
    const auto& uses = uses_[output];
    for (auto use = uses.lower_bound({values_[value].last_kept + 1, 0}); use != uses.end(); ++use)
      to_replan_.insert(use->first.first);
  }
  settle();
}

// A turn depends only on earlier ones.
void Timeline::settle() {
  while (!to_replan_.empty()) replan(to_replan_.extract(to_replan_.begin()).value());
  for (const int turn : to_measure_) measure(turn);
  to_measure_.clear();
}

void Timeline::add_run(int node, int turn) {
  for (const int v : nodes_[node].reads) {
    if (!is_gone(v, turn)) continue;
    // Any use since it went has made it again.
    const int last_use = std::prev(uses_[v].lower_bound({turn + 1, 0}))->first.first;
    if (!is_gone(v, last_use)) add_run(values_[v].writer, turn);
  }
  const Moment now(turn, turns_[turn].size());
  turns_[turn].push_back(node);
  for (const int v : nodes_[node].reads) uses_[v][now] = Use::reads;
  for (const int v : nodes_[node].writes) {
    if (node == turn || is_gone(v, turn)) uses_[v][now] = Use::makes;
  }
}

// The values that a turn uses.
std::set<int> Timeline::used_in(int turn) const {
  std::set<int> used;
  for (int place = 0; const int node : turns_[turn]) {
    used.insert(nodes_[node].reads.begin(), nodes_[node].reads.end());
    for (const int v : nodes_[node].writes) {
      if (uses_[v].contains({turn, place})) used.insert(v);
    }
    ++place;
  }
  return used;
}

void Timeline::replan(int turn) {
  const std::set<int> before = used_in(turn);
  for (const int v : before)
    uses_[v].erase(uses_[v].lower_bound({turn, 0}), uses_[v].lower_bound({turn + 1, 0}));
  turns_[turn].clear();
  add_run(turn, turn);
  const std::set<int> after = used_in(turn);

  to_measure_.insert(turn);
  for (const std::set<int>* used : {&before, &after}) {
    for (const int v : *used) {
      // The use before may have become a copy's last, or ceased to be.
      const auto first = uses_[v].lower_bound({turn, 0});
      if (first != uses_[v].begin()) to_measure_.insert(std::prev(first)->first.first);
      // The use after may now have to make it again, or no longer.
      if (!is_gone(v, turn) || before.contains(v) == after.contains(v)) continue;
      const auto next = uses_[v].lower_bound({turn + 1, 0});
      if (next != uses_[v].end()) to_replan_.insert(next->first.first);
    }
  }
}

void Timeline::measure(int turn) {
  Span span;
  for (int place = 0; const int number : turns_[turn]) {
    const Node& node = nodes_[number];
    for (const int v : node.writes) span.growth += static_cast<int64_t>(values_[v].bytes);
    span.peak = std::max(span.peak, span.growth + static_cast<int64_t>(node.workspace_bytes));
    for (const std::vector<int>* operands : {&node.reads, &node.writes}) {
      for (const int v : *operands) {
        auto use = uses_[v].find({turn, place});
        // What a repeat writes needlessly has no use, and lives for that step alone.
        const bool ends =
            use == uses_[v].end() ||
            (!values_[v].kept && (++use == uses_[v].end() || use->second == Use::makes));
        if (ends) span.growth -= static_cast<int64_t>(values_[v].bytes);
      }
    }
    if (number != turn) {
      span.added_seconds += node.repeat_seconds;
      span.late |= turn > node.deadline;
    }
    ++place;
  }

  size_t at = spans_.size() / 2 + turn;
  spans_[at] = span;
  for (at /= 2; at > 0; at /= 2) {
    const Span &first = spans_[2 * at], &second = spans_[2 * at + 1];
    spans_[at] = {first.growth + second.growth, std::max(first.peak, first.growth + second.peak),
                  first.added_seconds + second.added_seconds, first.late || second.late};
  }
}

}  // namespace cortado
