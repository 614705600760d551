#include "graph/recompute.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

#include "core/operation.hpp"
#include "graph/fusion.hpp"

namespace cortado {
namespace {

// A virtual buffer.
struct Value {
  uint64_t buffer = 0;
  size_t bytes = 0;
  std::vector<int> uses;  // positions, the writes included
  bool kept = false;
  bool repeatable = false;  // its writer may run again, at any time up to its last use
  int wait_ends = 0;        // the use that ends its longest wait
};

// A node, or a repeat of one.
struct Run {
  int node = 0;
  bool repeat = false;
  int before = 0;  // the position of the original node that it precedes, or is
};

struct Outcome {
  size_t peak = 0;
  double added_seconds = 0;
  std::vector<Run> runs;
};

class Planner {
 public:
  explicit Planner(Program& program) : program_(program), nodes_(program.nodes()) {
    std::map<uint64_t, int> numbers;
    reads_.resize(nodes_.size());
    writes_.resize(nodes_.size());
    for (Node* node : nodes_) {
      for (const auto& [name, tensor, access] : node->operands) {
        if (program.is_external(tensor)) continue;
        const auto [entry, fresh] = numbers.try_emplace(tensor.buffer, values_.size());
        Value& value = fresh ? values_.emplace_back() : values_[entry->second];
        value.buffer = tensor.buffer;
        value.kept = !program.is_private(tensor);
        value.bytes = std::max(value.bytes, tensor.offset * size_of(tensor.type) + tensor.bytes());
        if (!fresh && value.uses[0] == node->position) continue;  // it writes two views of it
        value.uses.push_back(node->position);
        (fresh ? writes_ : reads_)[node->position].push_back(entry->second);
      }
    }
    for (Value& value : values_) find_wait(value);
    dropped_.assign(values_.size(), false);
  }

  // Drops first the values that free the most for the least work. Each round allows more work for a
  // byte freed, counted in the time that one byte takes to cross the memory bus.
  void drop_until(size_t limit) {
    const std::vector<int> order = cheapest_first();
    Outcome now = simulate();
    for (const double price : {1.3, 1.8, 2.2, 2.6, 3.6, 5.0, 8.0, 16.0, 64.0, 1e9, 1e9}) {
      for (const int v : order) {
        if (now.peak <= limit) return;
        if (dropped_[v] || (price < 5 && is_side_output(v))) continue;
        dropped_[v] = true;
        Outcome then = simulate();
        const double freed = static_cast<double>(now.peak) - static_cast<double>(then.peak);
        dropped_[v] = freed > 0 && then.added_seconds - now.added_seconds <=
                                       price * freed / program_.device().bytes_per_second;
        if (dropped_[v]) now = std::move(then);
      }
    }
  }

  size_t peak() const { return simulate().peak; }

  // The last value to be dropped may have freed far more than was still needed.
  void keep_what_fits(size_t limit) {
    for (const std::vector<int> order = cheapest_first();
         const int v : std::views::reverse(order)) {
      if (!dropped_[v]) continue;
      dropped_[v] = false;
      dropped_[v] = peak() > limit;
    }
  }

  void rewrite() {
    std::map<uint64_t, uint64_t> renamed;
    const auto rename = [&](Tensor tensor, Access /*access*/) {
      if (renamed.contains(tensor.buffer)) tensor.buffer = renamed[tensor.buffer];
      return tensor;
    };
    for (const Run& run : simulate().runs) {
      Node& original = *nodes_[run.node];
      if (!run.repeat) {
        program_.edit(original, map_operands(original.problem, rename));
        continue;
      }
      // An output that was not dropped is written again too, to a buffer that nobody reads.
      std::map<uint64_t, uint64_t> lasting = renamed;
      for (const int v : writes_[run.node]) {
        renamed[values_[v].buffer] = Tensor::packed(DataType::u8, {}).buffer;
        if (is_gone(v, run.before)) lasting[values_[v].buffer] = renamed[values_[v].buffer];
      }
      Node repeat(map_operands(recorded_[run.node], rename));
      renamed = std::move(lasting);
      repeat.labels = original.labels;
      repeat.notes = original.notes;
      repeat.part = nodes_[run.before]->part;
      repeat.recomputed = true;
      program_.insert(nodes_[run.before]->position, std::move(repeat));
    }
  }

 private:
  // The values that can be dropped, by the time that it takes to make one of their bytes again.
  std::vector<int> cheapest_first() const {
    std::vector<int> order(values_.size());
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](int v) { return !values_[v].repeatable; });
    std::ranges::stable_sort(order, {}, [&](int v) {
      return seconds(values_[v].uses[0]) / static_cast<double>(values_[v].bytes);
    });
    return order;
  }

  // Of a repeat. One that joins a kernel which reads its input anyway only has to write.
  double seconds(int node) const {
    if (!writes_[node].empty()) {
      const Value& y = values_[writes_[node][0]];
      if (repeat_may_fuse(program_, *nodes_[node], *nodes_[y.wait_ends],
                          y.wait_ends == y.uses.back())) {
        return static_cast<double>(y.bytes) / program_.device().bytes_per_second;
      }
    }
    return program_.estimate(*nodes_[node]).seconds;
  }

  // Such as a mask. It is small, and it is wanted sooner than the main output, whose repeat can
  // otherwise be fused with a later step.
  bool is_side_output(int v) const {
    return std::ranges::any_of(writes_[values_[v].uses[0]], [&](int other) {
      return values_[other].bytes >= 8 * values_[v].bytes;
    });
  }

  void find_wait(Value& value) const {
    int longest = 1;
    for (size_t i = 1; i < value.uses.size(); ++i) {
      if (value.uses[i] - value.uses[i - 1] <= longest) continue;
      longest = value.uses[i] - value.uses[i - 1];
      value.wait_ends = value.uses[i];
    }
    // A Call's function knows its tensors by name, and a second copy has another.
    const auto is_call = [&](int position) { return nodes_[position]->as<Call>() != nullptr; };
    value.repeatable = longest > 1 && !value.kept && value.bytes > 0 &&
                       std::ranges::none_of(value.uses, is_call) &&
                       last_repeat(value.uses[0]) >= value.uses.back();
  }

  // The last position before which the node could run again and give the same results.
  int last_repeat(int position) const {
    const Node& node = *nodes_[position];
    int last = node.as<Call>() == nullptr ? static_cast<int>(nodes_.size()) : -1;
    for (const auto& [name, tensor, access] : node.operands) {
      if (access != Access::read && program_.writer(tensor) != &node) return -1;
      for (const Node* other : program_.writers(tensor)) {
        if (other->position > position && conflict(node, *other))
          last = std::min(last, other->position);
      }
    }
    return last;
  }

  // True if the first copy of a dropped value cannot serve at this position.
  bool is_gone(int v, int position) const {
    const std::vector<int>& uses = values_[v].uses;
    return dropped_[v] && position > *(std::ranges::lower_bound(uses, values_[v].wait_ends) - 1);
  }

  Outcome simulate() const {
    struct Life {
      size_t bytes;
      int first;
      int last;
    };
    Outcome outcome;
    std::vector<Life> lives;
    std::vector<int> current(values_.size(), -1);  // the life that a reader gets
    std::vector<bool> remade(values_.size(), false);
    bool possible = true;
    const auto emit = [&](const auto& self, int node, bool repeat, int before) -> void {
      for (const int v : reads_[node]) {
        if (!remade[v] && is_gone(v, before)) self(self, values_[v].uses[0], true, before);
      }
      const int step = static_cast<int>(outcome.runs.size());
      outcome.runs.push_back({node, repeat, before});
      if (repeat) {
        outcome.added_seconds += seconds(node);
        possible = possible && before <= deadline(node);
      }
      for (const int v : reads_[node])
        lives[current[v]].last = std::max(lives[current[v]].last, step);
      for (const int v : writes_[node]) {
        if (!repeat || is_gone(v, before)) {
          current[v] = static_cast<int>(lives.size());
          remade[v] = repeat;
        }
        lives.push_back({values_[v].bytes, step, values_[v].kept && !repeat ? INT32_MAX : step});
      }
    };
    for (int node = 0; node < std::ssize(nodes_); ++node) emit(emit, node, false, node);

    const int steps = static_cast<int>(outcome.runs.size());
    std::vector<int64_t> change(steps + 1);
    for (const Life& life : lives) {
      change[life.first] += static_cast<int64_t>(life.bytes);
      change[std::min(life.last, steps - 1) + 1] -= static_cast<int64_t>(life.bytes);
    }
    int64_t live = 0;
    for (int step = 0; step < steps; ++step) {
      live += change[step];
      const size_t workspace = program_.estimate(*nodes_[outcome.runs[step].node]).workspace_bytes;
      outcome.peak = std::max(outcome.peak, static_cast<size_t>(live) + workspace);
    }
    if (!possible) outcome.peak = SIZE_MAX;
    return outcome;
  }

  int deadline(int node) const {
    const auto [entry, fresh] = deadlines_.try_emplace(node);
    if (fresh) entry->second = last_repeat(node);
    return entry->second;
  }

  static std::vector<Problem> problems_of(const Nodes& nodes) {
    std::vector<Problem> problems;
    for (const Node* node : nodes) problems.push_back(node->problem);
    return problems;
  }

  Program& program_;
  Nodes nodes_;  // as they were before any rewriting
  std::vector<Problem> recorded_ = problems_of(nodes_);
  std::vector<Value> values_;
  // By node. A write that is not a value's first counts as a read: the value must be there.
  std::vector<std::vector<int>> reads_;
  std::vector<std::vector<int>> writes_;
  std::vector<bool> dropped_;
  mutable std::map<int, int> deadlines_;
};

}  // namespace

bool recompute_to_fit(Program& program, size_t limit) {
  Planner planner(program);
  planner.drop_until(limit);
  const bool fits = planner.peak() <= limit;
  if (fits) planner.keep_what_fits(limit);
  planner.rewrite();
  return fits;
}

}  // namespace cortado
