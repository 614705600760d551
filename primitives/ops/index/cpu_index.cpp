// Gather and TopK on the CPU.
#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "ops/index/engines.hpp"
#include "plan/streaming.hpp"
#include "runtime/parallel.hpp"

namespace cortado::lookup {
namespace {

int64_t lines_per_thread(const Lines& lines) { return ceil_div(8192, lines.length); }

void run_gather(const Gather& p, const Arguments& args) {
  const Lines table(args, p.table, 1);
  const Lines indices(args, p.indices, 0);
  const Lines y(args, p.y, 1);
  const std::vector<float> zeros(y.length);
  parallel_for(y.count, lines_per_thread(y), [&](int64_t first, int64_t end) {
    std::vector<float> scratch(y.length);
    for (int64_t i = first; i < end; ++i) {
      const int64_t row = row_of(indices, i, table.count);
      y.write(i, 1, row < 0 ? zeros.data() : table.read(row, 1, scratch.data()));
    }
  });
}

// Each thread owns a run of the table's rows, and adds to each in the order of the indices.
void run_gather_backward(const GatherBackward& p, const Arguments& args) {
  const Lines dy(args, p.dy, 1);
  const Lines indices(args, p.indices, 0);
  const Lines dtable(args, p.dtable, 1);
  const int64_t n = dtable.length;
  parallel_for(dtable.count, lines_per_thread(dtable), [&](int64_t first, int64_t end) {
    std::vector<std::pair<int64_t, int64_t>> uses;  // the row, and which index names it
    for (int64_t i = 0; i < dy.count; ++i) {
      const int64_t row = row_of(indices, i, end);
      if (row >= first) uses.emplace_back(row, i);
    }
    std::sort(uses.begin(), uses.end());
    std::vector<float> sums(n);
    std::vector<float> scratch(n);
    const auto add = [&](const float* values, float weight) {
      for (int64_t j = 0; j < n; ++j) sums[j] += weight * values[j];
    };
    auto use = uses.begin();
    for (int64_t row = first; row < end; ++row) {
      std::fill(sums.begin(), sums.end(), 0.0F);
      if (p.beta != 0) add(dtable.read(row, 1, scratch.data()), p.beta);
      for (; use != uses.end() && use->first == row; ++use) {
        add(dy.read(use->second, 1, scratch.data()), 1);
      }
      dtable.write(row, 1, sums.data());
    }
  });
}

void run_top_k(const TopK& p, const Arguments& args) {
  const Lines x(args, p.x, p.axis);
  const Lines values(args, p.values, p.axis);
  const Lines indices(args, p.indices, p.axis);
  const int64_t k = std::max(values.length, indices.length);
  parallel_for(x.count, lines_per_thread(x), [&](int64_t first, int64_t end) {
    std::vector<float> scratch(x.length);
    std::vector<uint64_t> keys(x.length);
    std::vector<float> top(k);
    for (int64_t line = first; line < end; ++line) {
      const float* scores = x.read(line, 1, scratch.data());
      for (int64_t i = 0; i < x.length; ++i) keys[i] = rank_key(scores[i], i);
      std::partial_sort(keys.begin(), keys.begin() + k, keys.end(), std::greater<>());
      for (int64_t j = 0; j < k; ++j) {
        const auto index = static_cast<uint32_t>(keys[j]);
        top[j] = scores[index];
        if (indices) store_index(indices, line, j, index);
      }
      if (values) values.write(line, 1, top.data());
    }
  });
}

}  // namespace

Offer cpu_gather(const Gather& p, const Device& device) {
  return offer_streaming(p, device, run_gather);
}

Offer cpu_gather_backward(const GatherBackward& p, const Device& device) {
  return offer_streaming(p, device, run_gather_backward, 0.5);
}

Offer cpu_top_k(const TopK& p, const Device& device) {
  return offer_streaming(p, device, run_top_k, 0.1);
}

}  // namespace cortado::lookup
