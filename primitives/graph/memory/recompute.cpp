#include "graph/memory/recompute.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <ranges>

#include "graph/fusion/fusion.hpp"
#include "graph/memory/timeline.hpp"
#include "plan/operation.hpp"

namespace cortado {
namespace {

// A virtual buffer.
struct Value {
  uint64_t buffer = 0;
  size_t bytes = 0;
  std::vector<int> uses;  // the numbers of nodes, the writers included
  bool kept = false;
  bool recomputable = false;  // its writer may run again, at any time up to its last use
  // The uses on either side of its longest wait.
  int wait_starts = 0;
  int wait_ends = 0;
};

// The work that each round of the search allows for a byte freed, in the time that one byte takes
// to cross the memory bus. These are steps of a search, not measurements: they lie close together
// up to the price of a few passes over memory, where most candidates are, and end with any price.
constexpr std::array kPrices = {1.3, 1.8, 2.2, 2.6, 3.6, 5.0, 8.0, 16.0, 64.0, 1e9, 1e9};
constexpr double kSideOutputPrice = 5;  // the first at which a mask is dropped
constexpr double kCheapPrice = 3.6;

class Planner {
 public:
  explicit Planner(Program& program)
      : program_(program), nodes_(program.nodes()), steps_(nodes_.size()), timeline_(survey()) {}

  // Drops first the values that free the most for the least work.
  void drop_until(size_t limit, double highest_price) {
    const std::vector<int> order = cheapest_first();
    for (const double price : kPrices) {
      if (price > highest_price) return;
      for (const int v : order) {
        if (peak() <= limit) return;
        if (timeline_.is_dropped(v) || (price < kSideOutputPrice && is_side_output(v))) continue;
        const auto bytes = static_cast<double>(peak());
        const double seconds = timeline_.added_seconds();
        timeline_.set_dropped(v, true);
        const double freed = bytes - static_cast<double>(peak());
        const double worth = price * freed / program_.device().bytes_per_second;
        if (freed <= 0 || timeline_.added_seconds() - seconds > worth)
          timeline_.set_dropped(v, false);
      }
    }
  }

  size_t peak() const { return timeline_.peak(); }

  // The last value to be dropped may have freed far more than was still needed.
  void keep_what_fits(size_t limit) {
    for (const std::vector<int> order = cheapest_first();
         const int v : std::views::reverse(order)) {
      if (!timeline_.is_dropped(v)) continue;
      timeline_.set_dropped(v, false);
      if (peak() > limit) timeline_.set_dropped(v, true);
    }
  }

  void rewrite() {
    std::vector<Problem> recorded;
    recorded.reserve(nodes_.size());
    for (const Node* node : nodes_) recorded.push_back(node->problem);
    std::map<uint64_t, uint64_t> renamed;
    std::map<uint64_t, uint64_t> written;  // by the recomputation at hand
    const auto rename = [&](Tensor tensor, Access /*access*/) {
      if (written.contains(tensor.buffer)) {
        tensor.buffer = written[tensor.buffer];
      } else if (renamed.contains(tensor.buffer)) {
        tensor.buffer = renamed[tensor.buffer];
      }
      return tensor;
    };
    for (int turn = 0; turn < std::ssize(nodes_); ++turn) {
      for (const int number : timeline_.recomputations(turn)) {
        // An output that was not dropped is written again too, to a buffer that nobody reads.
        for (const int v : steps_[number].writes) {
          const uint64_t buffer = values_[v].buffer;
          written[buffer] = Tensor::packed(DataType::u8, {}).buffer;
          if (timeline_.is_gone(v, turn)) renamed[buffer] = written[buffer];
        }
        Node recomputation(map_operands(recorded[number], rename));
        written.clear();
        recomputation.labels = nodes_[number]->labels;
        recomputation.fusions = nodes_[number]->fusions;
        recomputation.refusals = nodes_[number]->refusals;
        recomputation.part = nodes_[turn]->part;
        recomputation.recomputed = true;
        program_.insert(nodes_[turn], std::move(recomputation));
      }
      program_.edit(*nodes_[turn], map_operands(recorded[turn], rename));
    }
  }

 private:
  // Fills values_ and steps_.
  Timeline survey() {
    std::map<uint64_t, int> numbers;
    for (int i = 0; i < std::ssize(nodes_); ++i) {
      steps_[i].workspace_bytes = program_.estimate(*nodes_[i]).workspace_bytes;
      for (const auto& [name, tensor, access] : nodes_[i]->operands) {
        if (program_.is_external(tensor)) continue;
        const auto [entry, fresh] = numbers.try_emplace(tensor.buffer, values_.size());
        Value& value = fresh ? values_.emplace_back() : values_[entry->second];
        value.buffer = tensor.buffer;
        value.kept = !program_.is_private(tensor);
        value.bytes = std::max(value.bytes, buffer_bytes(tensor));
        if (!fresh && value.uses.back() == i) continue;  // the node has two views of it
        value.uses.push_back(i);
        (fresh ? steps_[i].writes : steps_[i].reads).push_back(entry->second);
      }
    }
    std::vector<Timeline::Value> values;
    values.reserve(values_.size());
    for (Value& value : values_) {
      find_wait(value);
      values.push_back({value.bytes, value.kept, value.uses[0], value.wait_starts});
    }
    for (const Value& value : values_) {
      if (value.recomputable) steps_[value.uses[0]].recompute_seconds = seconds(value.uses[0]);
    }
    return {steps_, std::move(values)};
  }

  // The values that can be dropped, by the time that it takes to make one of their bytes again.
  std::vector<int> cheapest_first() const {
    std::vector<int> order(values_.size());
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](int v) { return !values_[v].recomputable; });
    std::ranges::stable_sort(order, {}, [&](int v) {
      return steps_[values_[v].uses[0]].recompute_seconds / static_cast<double>(values_[v].bytes);
    });
    return order;
  }

  // Of a recomputation. One that joins a kernel which reads its input anyway only has to write.
  double seconds(int node) const {
    const Value& y = values_[steps_[node].writes[0]];
    if (recomputation_may_fuse(program_, *nodes_[node], *nodes_[y.wait_ends],
                               y.wait_ends == y.uses.back()))
      return static_cast<double>(y.bytes) / program_.device().bytes_per_second;
    return program_.estimate(*nodes_[node]).seconds;
  }

  // Such as a mask. It is small, and it is wanted sooner than the main output, whose recomputation
  // can otherwise be fused with a later step.
  bool is_side_output(int v) const {
    return std::ranges::any_of(steps_[values_[v].uses[0]].writes, [&](int other) {
      return values_[other].bytes >= 8 * values_[v].bytes;
    });
  }

  void find_wait(Value& value) {
    int longest = 1;
    for (size_t i = 1; i < value.uses.size(); ++i) {
      if (value.uses[i] - value.uses[i - 1] <= longest) continue;
      longest = value.uses[i] - value.uses[i - 1];
      value.wait_starts = value.uses[i - 1];
      value.wait_ends = value.uses[i];
    }
    // A Call's function knows its tensors by name, and a second copy has another.
    const auto is_call = [&](int node) { return nodes_[node]->as<Call>() != nullptr; };
    if (longest == 1 || value.kept || value.bytes == 0 || std::ranges::any_of(value.uses, is_call))
      return;
    steps_[value.uses[0]].deadline = last_recomputation(*nodes_[value.uses[0]]);
    value.recomputable = steps_[value.uses[0]].deadline >= value.uses.back();
  }

  // The last node before which this one could run again and give the same results.
  int last_recomputation(const Node& node) const {
    int64_t last = INT64_MAX;
    for (const auto& [name, tensor, access] : node.operands) {
      if (access != Access::read && program_.writer(tensor) != &node) return -1;
      for (const Node* other : program_.writers(tensor)) {
        if (other->position > node.position && conflict(node, *other))
          last = std::min(last, other->position);
      }
    }
    return static_cast<int>(std::ranges::lower_bound(nodes_, last, {}, &Node::position) -
                            nodes_.begin());
  }

  Program& program_;
  Nodes nodes_;                        // as they were before any rewriting
  std::vector<Timeline::Work> steps_;  // by node
  std::vector<Value> values_;
  Timeline timeline_;
};

bool recompute(Program& program, size_t limit, double highest_price) {
  Planner planner(program);
  planner.drop_until(limit, highest_price);
  const bool fits = planner.peak() <= limit;
  if (fits) planner.keep_what_fits(limit);
  planner.rewrite();
  return fits;
}

}  // namespace

bool recompute_to_fit(Program& program, size_t limit) {
  return recompute(program, limit, kPrices.back());
}

void recompute_cheaply(Program& program, size_t limit) { recompute(program, limit, kCheapPrice); }

size_t peak_live_bytes(Program& program) { return Planner(program).peak(); }

}  // namespace cortado
