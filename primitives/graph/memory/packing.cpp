#include "graph/memory/packing.hpp"

#include <algorithm>
#include <bit>
#include <functional>

#include "cortado/require.hpp"
#include "runtime/numeric.hpp"

namespace cortado {
namespace {

// Taken bytes. Ranges that touch are merged, so a search passes a stack of tensors in one step.
class Ranges {
 public:
  void add(size_t first, size_t end) {
    auto range = firsts_.lower_bound(first);
    for (; range != firsts_.end() && range->second <= end; range = firsts_.erase(range)) {
      first = std::min(first, range->second);
      end = std::max(end, range->first);
    }
    firsts_.emplace_hint(range, end, first);
  }

  // The lowest offset from `offset` on that has this many bytes free.
  size_t fit(size_t offset, size_t bytes) const {
    for (auto range = firsts_.upper_bound(offset);
         range != firsts_.end() && range->second < offset + bytes; ++range) {
      offset = range->first;
    }
    return offset;
  }

 private:
  std::map<size_t, size_t> firsts_;  // by end
};

// What is taken at each step, as a binary tree of spans of steps.
class Occupancy {
 public:
  explicit Occupancy(size_t steps) : spans_(2 * std::bit_ceil(steps)) {}

  size_t place(int first_step, int last_step, size_t bytes) {
    std::vector<Span*> inside;
    std::vector<Span*> around;
    split(first_step, last_step + 1, 1, 0, spans_.size() / 2, inside, around);
    size_t offset = 0;
    for (size_t tried = SIZE_MAX; offset != tried;) {
      tried = offset;
      for (const Span* span : around) offset = span->throughout.fit(offset, bytes);
      for (const Span* span : inside) offset = span->sometime.fit(offset, bytes);
    }
    for (Span* span : inside) span->throughout.add(offset, offset + bytes);
    for (const auto* spans : {&inside, &around}) {
      for (Span* span : *spans) span->sometime.add(offset, offset + bytes);
    }
    return offset;
  }

 private:
  // Both leave out what is taken throughout the span above.
  struct Span {
    Ranges throughout;
    Ranges sometime;
  };

  // Finds the largest spans inside the steps from `first` to before `end`, and those above them.
  void split(size_t first, size_t end, size_t at, size_t start, size_t length,
             std::vector<Span*>& inside, std::vector<Span*>& around) {
    if (end <= start || start + length <= first) return;
    if (first <= start && start + length <= end) return inside.push_back(&spans_[at]);
    around.push_back(&spans_[at]);
    split(first, end, 2 * at, start, length / 2, inside, around);
    split(first, end, 2 * at + 1, start + length / 2, length / 2, inside, around);
  }

  std::vector<Span> spans_;  // from index 1
};

}  // namespace

size_t pack(std::vector<Placement>& placements) {
  std::vector<Placement*> waiting;
  waiting.reserve(placements.size());
  int steps = 0;
  for (Placement& placement : placements) {
    waiting.push_back(&placement);
    steps = std::max(steps, placement.last_step + 1);
  }
  std::ranges::stable_sort(waiting, std::greater(), [](const Placement* p) {
    return std::pair(p->bytes, p->last_step - p->first_step);
  });
  Occupancy occupancy(steps);
  size_t total = 0;
  for (Placement* next : waiting) {
    const size_t bytes = round_up(next->bytes, kMemoryAlignment);
    next->offset = bytes == 0 ? 0 : occupancy.place(next->first_step, next->last_step, bytes);
    require(next->offset + bytes < size_t{1} << 62, "the graph needs more than 2^62 bytes");
    total = std::max(total, next->offset + bytes);
  }
  return total;
}

}  // namespace cortado
