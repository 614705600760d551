// The two steps of batch norm that reduce each channel: its moments and its gradient sums.
//
// One launch of about a block a multiprocessor. A block of 512 threads takes a narrow strip of
// channels and every `splits`-th run of its pixels. Threads sum in registers; a small team for each
// channel merges their sums through 37 KB of shared memory, and the strip's last block merges the
// blocks' sums the same way. Every order is fixed.
#include <vector>

#include "ops/norm/coefficients.cuh"
#include "ops/norm/engines.hpp"

namespace cortado::norm {
namespace {

constexpr int kThreads = 512;
constexpr int kMaxSumLanes = 16;

struct Layout : Strips {
  int64_t channels;
  int splits = 1;
  int team = 1;  // threads that merge one channel: a power of two within a warp

  Layout(const Tensor& x, int max_lanes) : Strips(x, max_lanes, kThreads), channels(x.sizes[1]) {
    while (team < kWarpSize && 2 * team * lanes * 8 <= kThreads) team *= 2;
  }

  size_t workspace_bytes() const { return splits > 1 ? channels * splits * sizeof(float4) : 0; }
  Launch how() const {
    return {.grid = static_cast<unsigned>(strips * splits), .block = kThreads, .early = true};
  }
};

// Where a thread stands in a Layout.
struct Place {
  int strip, split, lane, block_row, column;
  int64_t first_row;  // past the end for a thread with no work
  int64_t stride;

  CORTADO_DEVICE explicit Place(const Layout& l)
      : strip(blockIdx.x % l.strips),
        split(blockIdx.x / l.strips),
        lane(threadIdx.x % l.lanes),
        block_row(threadIdx.x / l.lanes),
        column(strip * l.lanes + lane),
        first_row(block_row < l.block_rows && column < l.columns ? split * l.block_rows + block_row
                                                                 : l.rows),
        stride(l.splits * l.block_rows) {}
};

// What is known of one channel from `count` of its values.
struct Partial {
  float first = 0;
  float second = 0;
  float count = 0;
};

// The mean, and the sum of squared distances from it, merged by Chan's formula.
struct MomentsResult {
  Vector mean, variance;

  CORTADO_DEVICE static Partial merge(const Partial& a, const Partial& b) {
    const float count = a.count + b.count;
    const float distance = b.first - a.first;
    const float move = distance * __fdividef(b.count, count);
    const Partial both{a.first + move, a.second + b.second + distance * move * a.count, count};
    return a.count == 0 ? b : b.count == 0 ? a : both;
  }
  CORTADO_DEVICE void store(int64_t channel, const Partial& total) const {
    mean[channel] = total.first;
    variance[channel] = total.second / total.count;
  }
};

// sum(g) and sum(g * (x - mean))
struct SumsResult {
  Vector variance, dscale, dshift;
  float epsilon;

  CORTADO_DEVICE static Partial merge(const Partial& a, const Partial& b) {
    return {a.first + b.first, a.second + b.second};
  }
  CORTADO_DEVICE void store(int64_t channel, const Partial& total) const {
    dshift[channel] = total.first;
    dscale[channel] = total.second * rsqrtf(variance[channel] + epsilon);
  }
};

// Merges part(0) to part(count - 1). The team's first thread gets the result.
template <class Result, class F>
CORTADO_DEVICE Partial merge_in_team(int team, int count, const F& part) {
  constexpr int kBatch = 4;  // read together, so that their latencies overlap
  Partial total;
  for (int first = threadIdx.x % team; first < count; first += kBatch * team) {
    Partial parts[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (first + u * team < count) parts[u] = part(first + u * team);
    }
    total = Result::merge(
        total, Result::merge(Result::merge(parts[0], parts[1]), Result::merge(parts[2], parts[3])));
  }
  for (int distance = 1; distance < team; distance *= 2) {
    total = Result::merge(total, {__shfl_xor_sync(kAllLanes, total.first, distance),
                                  __shfl_xor_sync(kAllLanes, total.second, distance),
                                  __shfl_xor_sync(kAllLanes, total.count, distance)});
  }
  return total;
}

// Merges every thread's sums for its eight channels, across the block and then across blocks.
template <class Result>
CORTADO_DEVICE void merge_channels(const Layout& l, const Place& at, const float (&first)[8],
                                   const float (&second)[8], float count, const Result& result,
                                   float4* partials, unsigned* counters) {
  // The padding spreads the writers and the readers alike over the banks.
  __shared__ float2 sums[8][kThreads + 2 * kMaxSumLanes + 8];
  __shared__ float counts[kThreads];
  const int lane_pitch = l.block_rows + 2;
  if (at.block_row < l.block_rows) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[i][at.lane * lane_pitch + at.block_row] = {first[i], second[i]};
    if (at.lane == 0) counts[at.block_row] = count;
  }
  __syncthreads();

  const int local = threadIdx.x / l.team;
  const int64_t channel = int64_t{at.strip} * l.lanes * 8 + local;
  const bool real = local < l.lanes * 8 && channel < l.channels;
  const bool leads = real && threadIdx.x % l.team == 0;
  Partial total = merge_in_team<Result>(l.team, real ? l.block_rows : 0, [&](int row) {
    const float2 pair = sums[local % 8][local / 8 * lane_pitch + row];
    return Partial{pair.x, pair.y, counts[row]};
  });
  if (l.splits > 1) {
    if (leads)
      partials[channel * l.splits + at.split] = {total.first, total.second, total.count, 0};
    if (!is_last_block(counters + at.strip, l.splits)) return;
    total = merge_in_team<Result>(l.team, real ? l.splits : 0, [&](int split) {
      const float4 part = __ldcg(partials + channel * l.splits + split);
      return Partial{part.x, part.y, part.z};
    });
  }
  if (leads) result.store(channel, total);
}

template <class Access>
__global__ __launch_bounds__(kThreads) void batch_norm_moments(Layout l, typename Access::Rows x,
                                                               MomentsResult result,
                                                               float4* partials,
                                                               unsigned* counters) {
  constexpr int kDepth = 2 * Access::kDepth;
  const Place at(l);
  wait_for_previous_kernel();
  // Distances from the thread's own first value: small at any mean, and an outlier there spoils
  // few.
  Octet<typename Access::Element> origin = {};
  if (at.first_row < l.rows) origin = x.load(at.first_row, at.column);
  float pivots[8], sums[8] = {}, squares[8] = {};
  float count = 0;
  for (int64_t row = at.first_row; row < l.rows; row += kDepth * at.stride) {
    Octet<typename Access::Element> xs[kDepth];
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      if (row + u * at.stride < l.rows) xs[u] = x.load(row + u * at.stride, at.column);
    }
    origin.unpack(pivots);
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      if (row + u * at.stride >= l.rows) break;
      float values[8];
      xs[u].unpack(values);
      ++count;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float distance = values[i] - pivots[i];
        sums[i] += distance;
        squares[i] = fmaf(distance, distance, squares[i]);
      }
    }
  }
  origin.unpack(pivots);
  const float share = 1 / fmaxf(count, 1);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float distance = sums[i] * share;
    squares[i] -= distance * sums[i];
    if (squares[i] < 0) squares[i] = 0;
    pivots[i] += distance;
  }
  merge_channels(l, at, pivots, squares, count, result, partials, counters);
}

template <class Access>
__global__ __launch_bounds__(kThreads) void batch_norm_sums(
    Layout l, typename Access::Rows x, typename Access::Rows dy, typename Access::Mask mask,
    typename Access::Rows masked, typename Access::Channels mean, SumsResult result,
    float4* partials, unsigned* counters) {
  constexpr int kDepth = Access::kDepth;
  const Place at(l);
  wait_for_previous_kernel();
  float means[8], sums[8] = {}, products[8] = {};
  mean.load(at.column < l.columns ? at.column : 0, means);
  for (int64_t first = at.first_row; first < l.rows; first += kDepth * at.stride) {
    Octet<typename Access::Element> xs[kDepth], dys[kDepth];
    unsigned bits[kDepth];
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      const int64_t row = first + u * at.stride;
      if (row >= l.rows) continue;
      xs[u] = x.load(row, at.column);
      dys[u] = dy.load(row, at.column);
      bits[u] = mask ? mask.at(row, at.column) : 0xff;
    }
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      const int64_t row = first + u * at.stride;
      if (row >= l.rows) break;
      float values[8], g[8];
      xs[u].unpack(values);
      unpack_masked(dys[u], bits[u], g);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i] += g[i];
        products[i] = fmaf(g[i], values[i] - means[i], products[i]);
      }
      if (masked) masked.store(row, at.column, Octet<typename Access::Element>::pack(g));
    }
  }
  merge_channels(l, at, sums, products, 0, result, partials, counters);
}

template <class Access>
void run(const Moments& p, const Layout& l, const Arguments& args) {
  launch(batch_norm_moments<Access>, l.how(), args.stream, l, {args, p.x},
         {{args, p.mean}, {args, p.variance}}, static_cast<float4*>(args.workspace),
         stream_counters(args.stream));
}

template <class Access>
void run(const BatchNormSums& p, const Layout& l, const Arguments& args) {
  launch(batch_norm_sums<Access>, l.how(), args.stream, l, {args, p.x}, {args, p.dy},
         {args, p.mask}, {args, p.g}, {args, p.mean},
         {{args, p.variance}, {args, p.dscale}, {args, p.dshift}, p.epsilon},
         static_cast<float4*>(args.workspace), stream_counters(args.stream));
}

// A candidate is named <lanes>x<splits>. Those with one split need no workspace.
template <class Access, class P>
Offer offer_layouts(const P& p, const Device& device, double efficiency) {
  Offer offered;
  const double stream_seconds = streaming_seconds(p, device, efficiency) - kLaunchSeconds;
  for (const auto [max_lanes, split] : {std::pair{kMaxSumLanes, true}, {8, true}, {2, false}}) {
    Layout l(p.x, max_lanes);
    if (split) {  // at least four rows a thread, since every split lengthens the last merge
      l.splits = static_cast<int>(std::clamp<int64_t>(ceil_div(l.rows, 4 * l.block_rows), 1,
                                                      std::max(device.processors / l.strips, 1)));
    }
    const std::string config = std::to_string(l.lanes) + "x" + std::to_string(l.splits);
    if (std::ranges::count(offered.candidates, config, &Candidate::config) > 0) continue;
    // Half of the multiprocessors can draw all the bandwidth. Narrow strips waste DRAM pages.
    const double share = std::min(2.0 * l.strips * l.splits / device.processors, 1.0);
    const double narrowness = l.strips > 1 ? 1 + 0.5 / l.lanes : 1;
    const double merge_seconds = l.splits > 1 ? 1e-6 + 4e-7 * ceil_div(l.splits, 4 * l.team) : 0;
    offered.candidates.push_back(
        {.config = config,
         .seconds = kLaunchSeconds + stream_seconds * narrowness / share + merge_seconds,
         .workspace_bytes = l.workspace_bytes(),
         .build = ready([p, l](const Arguments& args) { run<Access>(p, l, args); })});
  }
  return offered;
}

}  // namespace

Offer nhwc_moments(const Moments& p, const Device& device) {
  if (const std::string why = why_not_octets({p.x}); !why.empty()) return decline(why);
  return dispatch_floating(p.x.type,
                           [&]<class T>(T) { return offer_layouts<Nhwc<T>>(p, device, 1); });
}

Offer nhwc_sums(const BatchNormSums& p, const Device& device) {
  std::string why = why_not_octets({p.x, p.dy, p.g, p.mean});
  if (why.empty()) why = why_not_mask_rows(p.mask);
  if (!why.empty()) return decline(why);
  return dispatch_floating(p.x.type,
                           [&]<class T>(T) { return offer_layouts<Nhwc<T>>(p, device, 1); });
}

Offer general_moments(const Moments& p, const Device& device) {
  return offer_layouts<General>(p, device, 0.2);
}

Offer general_sums(const BatchNormSums& p, const Device& device) {
  return offer_layouts<General>(p, device, 0.2);
}

}  // namespace cortado::norm
