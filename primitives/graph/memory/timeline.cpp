#include "graph/memory/timeline.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

namespace cortado {

Timeline::Timeline(std::vector<Work> nodes, std::vector<Value> values)
    : nodes_(std::move(nodes)),
      values_(std::move(values)),
      dropped_(values_.size()),
      recomputations_(nodes_.size()),
      uses_(values_.size()),
      spans_(2 * std::bit_ceil(nodes_.size())),
      changes_(values_.size()) {
  for (int turn = 0; turn < std::ssize(nodes_); ++turn) {
    for (const int v : nodes_[turn].reads) uses_[v].push_back({turn, kOwnPlace, false});
    for (const int v : nodes_[turn].writes) uses_[v].push_back({turn, kOwnPlace, true});
  }
  for (int turn = 0; turn < std::ssize(nodes_); ++turn) measure(turn);
}

void Timeline::set_dropped(int value, bool dropped) {
  dropped_[value] = dropped;
  // A recomputation for another of the writer's outputs makes this one too.
  for (const int output : nodes_[values_[value].writer].writes) {
    const auto first = use_from(output, values_[value].last_kept + 1);
    for (auto use = first; use != uses_[output].end(); ++use) {
      if (use->makes || (output == value && use == first)) to_replan_.insert(use->turn);
    }
  }
  // A turn depends only on earlier ones.
  while (!to_replan_.empty()) replan(to_replan_.extract(to_replan_.begin()).value());
  std::ranges::sort(to_measure_);
  to_measure_.erase(std::ranges::unique(to_measure_).begin(), to_measure_.end());
  for (const int turn : to_measure_) measure(turn);
  to_measure_.clear();
}

Timeline::Uses::iterator Timeline::use_from(int value, int turn, int place) {
  return std::ranges::partition_point(uses_[value], [&](const Use& use) {
    return use.turn < turn || (use.turn == turn && use.place < place);
  });
}

// True if the copy from before this moment is read again.
bool Timeline::is_carried_in(int value, int turn, int place) {
  const auto use = use_from(value, turn, place);
  return use != uses_[value].end() && !use->makes;
}

// Call it before the value's uses change.
Timeline::Change& Timeline::change_of(int value, int turn) {
  Change& change = changes_[value];
  if (!change.was_used && !change.is_used) {
    changed_.push_back(value);
    change.was_carried_in = is_carried_in(value, turn);
  }
  return change;
}

void Timeline::make_inputs(int node, int turn) {
  for (const int input : nodes_[node].reads) {
    // Any use since it went has made it again.
    if (!is_gone(input, turn) || is_gone(input, std::prev(use_from(input, turn, kOwnPlace))->turn))
      continue;
    const int writer = values_[input].writer;
    make_inputs(writer, turn);
    const auto place = static_cast<int>(recomputations_[turn].size());
    recomputations_[turn].push_back(writer);
    const auto add_use = [&](int v, bool makes) {
      change_of(v, turn).is_used = true;
      uses_[v].insert(use_from(v, turn, place), {turn, place, makes});
    };
    for (const int v : nodes_[writer].reads) add_use(v, false);
    for (const int v : nodes_[writer].writes) {
      if (is_gone(v, turn)) add_use(v, true);
    }
  }
}

void Timeline::replan(int turn) {
  for (const int node : recomputations_[turn]) {
    for (const std::vector<int>* operands : {&nodes_[node].reads, &nodes_[node].writes}) {
      for (const int v : *operands) {
        const auto first = use_from(v, turn), end = use_from(v, turn, kOwnPlace);
        if (first == end) continue;
        change_of(v, turn).was_used = true;
        uses_[v].erase(first, end);
      }
    }
  }
  recomputations_[turn].clear();
  make_inputs(turn, turn);

  to_measure_.push_back(turn);
  for (const int v : changed_) {
    const Change change = std::exchange(changes_[v], {});
    // The use before may have become a copy's last, or ceased to be.
    if (is_carried_in(v, turn) != change.was_carried_in)
      to_measure_.push_back(std::prev(use_from(v, turn))->turn);
    // The use after may now have to make it again, or no longer.
    if (!is_gone(v, turn) || change.was_used == change.is_used) continue;
    if (const auto next = use_from(v, turn + 1); next != uses_[v].end())
      to_replan_.insert(next->turn);
  }
  changed_.clear();
}

void Timeline::measure(int turn) {
  Span span{.impossible = recomputations_[turn].size() > kLongestChain};
  const auto run = [&](const Work& node, int place) {
    const bool own = place == kOwnPlace;
    const auto bytes = [&](int v) { return static_cast<int64_t>(values_[v].bytes); };
    const auto lives_on = [&](int v) {
      return values_[v].kept ||
             (own ? is_carried_in(v, turn + 1) : is_carried_in(v, turn, place + 1));
    };
    for (const int v : node.writes) span.growth += bytes(v);
    span.peak = std::max(span.peak, span.growth + static_cast<int64_t>(node.workspace_bytes));
    for (const int v : node.reads) span.growth -= lives_on(v) ? 0 : bytes(v);
    // What a recomputation writes needlessly lives for that step alone.
    for (const int v : node.writes)
      span.growth -= (own || is_gone(v, turn)) && lives_on(v) ? 0 : bytes(v);
  };
  for (int place = 0; const int node : recomputations_[turn]) {
    run(nodes_[node], place++);
    span.added_seconds += nodes_[node].recompute_seconds;
    span.impossible |= turn > nodes_[node].deadline;
  }
  run(nodes_[turn], kOwnPlace);

  size_t at = spans_.size() / 2 + turn;
  spans_[at] = span;
  for (at /= 2; at > 0; at /= 2) {
    const Span &first = spans_[2 * at], &second = spans_[2 * at + 1];
    spans_[at] = {first.growth + second.growth, std::max(first.peak, first.growth + second.peak),
                  first.added_seconds + second.added_seconds,
                  first.impossible || second.impossible};
  }
}

}  // namespace cortado
