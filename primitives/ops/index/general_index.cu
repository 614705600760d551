// Gather and TopK on the GPU.
#include "cuda/lines.cuh"
#include "ops/index/engines.hpp"
#include "plan/streaming.hpp"

namespace cortado::lookup {
namespace {

__global__ void gather(Lines table, Lines indices, Lines y) {
  for_each_element(y, [&](int64_t i, int64_t j) {
    const int64_t row = row_of(indices, i, table.count);
    Line(y, i).set(j, row < 0 ? 0 : Line(table, row)[j]);
  });
}

// A warp owns a row of the table and searches the indices for it, 32 at a time, so its sums have a
// fixed order with neither atomics nor a sorted copy. It searches once for each 256 columns, and
// after the first time only where it found the row.
__global__ void gather_backward(Lines dy, Lines indices, Lines dtable, float beta) {
  constexpr int kColumnsEach = 8;
  const Team warp(dtable.count, kWarpSize);
  wait_for_previous_kernel();
  if (!warp.active) return;
  const Line target(dtable, warp.line);
  int64_t first = 0;
  int64_t end = dy.count;
  for (int64_t start = 0; start < dtable.length; start += kColumnsEach * kWarpSize) {
    float sums[kColumnsEach] = {};
    int64_t first_found = end;
    int64_t end_found = 0;
    for (int64_t base = first; base < end; base += kWarpSize) {
      const int64_t i = base + warp.member;
      unsigned matches =
          __ballot_sync(kAllLanes, i < end && row_of(indices, i, dtable.count) == warp.line);
      for (; matches != 0; matches &= matches - 1) {
        const int64_t match = base + __ffs(matches) - 1;
        if (end_found == 0) first_found = match;
        end_found = match + 1;
        const Line source(dy, match);
#pragma unroll
        for (int u = 0; u < kColumnsEach; ++u) {
          const int64_t j = start + u * kWarpSize + warp.member;
          if (j < dtable.length) sums[u] += source[j];
        }
      }
    }
    first = first_found;
    end = end_found;
#pragma unroll
    for (int u = 0; u < kColumnsEach; ++u) {
      const int64_t j = start + u * kWarpSize + warp.member;
      if (j < dtable.length) target.set(j, sums[u] + (beta != 0 ? beta * target[j] : 0));
    }
  }
}

// k rounds, each of which finds the largest key below the last round's.
__global__ void top_k(int team_size, Lines xs, Lines values, Lines indices, int64_t k) {
  using Key = unsigned long long;
  const Team team(xs.count, team_size);
  const Line x(xs, team.line);
  wait_for_previous_kernel();
  Key limit = ~Key{0};
  for (int64_t j = 0; j < k; ++j) {
    Key best = 0;
    team.share(xs.length, [&](int64_t i) {
      const Key key = rank_key(x[i], i);
      if (key < limit && key > best) best = key;
    });
    limit = team.reduce(best, [](Key a, Key b) { return a > b ? a : b; });
    if (!team.active || team.member != 0) continue;
    const auto index = static_cast<uint32_t>(limit);
    if (values) Line(values, team.line).set(j, x[index]);
    if (indices) store_index(indices, team.line, j, index);
  }
}

void run_gather(const Gather& p, const Arguments& args) {
  launch(gather, covering(p.y.count()), args.stream, {args, p.table, 1}, {args, p.indices, 0},
         {args, p.y, 1});
}

void run_gather_backward(const GatherBackward& p, const Arguments& args) {
  launch(gather_backward, Team::launch_for(p.dtable.sizes[0], kWarpSize), args.stream,
         {args, p.dy, 1}, {args, p.indices, 0}, {args, p.dtable, 1}, p.beta);
}

void run_top_k(const TopK& p, const Arguments& args) {
  const Lines x(args, p.x, p.axis);
  const int team_size = Team::size_for(x);
  launch(top_k, Team::launch_for(x.count, team_size), args.stream, team_size, x,
         {args, p.values, p.axis}, {args, p.indices, p.axis},
         (p.values ? p.values : p.indices).sizes[p.axis]);
}

}  // namespace

Offer general_gather(const Gather& p, const Device& device) {
  return offer_streaming(p, device, run_gather, 0.4);
}

Offer general_gather_backward(const GatherBackward& p, const Device& device) {
  return offer_streaming(p, device, run_gather_backward, 0.2);
}

Offer general_top_k(const TopK& p, const Device& device) {
  return offer_streaming(p, device, run_top_k, 0.1);
}

}  // namespace cortado::lookup
