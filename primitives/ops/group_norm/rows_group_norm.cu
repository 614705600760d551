// Layer and RMS norm: one group, whose values are consecutive. A team of threads holds a row in
// registers, up to 64 bytes a thread, so each value is read once.
//
// Backward, a block stays on its multiprocessor and goes down the rows, with the next ones arriving
// in shared memory. Each thread keeps its own channels' sums for dscale and dshift in registers,
// and a second kernel adds the blocks' sums.
#include "cuda/octets.cuh"
#include "cuda/sm80/warp.cuh"
#include "ops/group_norm/sums.cuh"

namespace cortado::group_norm {
namespace {

constexpr int kMaxThreads = 512;
// Of each tensor. On an H100, 32 was up to a quarter slower for rows of 768 to 8192.
constexpr int kThreadBytes = 64;

// A power of two of lanes, or some whole warps.
template <int kOctets>
struct RowTeam {
  int size, columns;
  int member = threadIdx.x % size, number = threadIdx.x / size, teams = blockDim.x / size;

  // Calls visit(k, column) for this thread's octets.
  template <class F>
  CORTADO_DEVICE void share(bool active, const F& visit) const {
#pragma unroll
    for (int k = 0; k < kOctets; ++k) {
      if (active && k * size + member < columns) visit(k, k * size + member);
    }
  }

  // The sum over the team, divided by the row's length. All threads of the block call it, and
  // `turn` alternates, which spares a second barrier.
  CORTADO_DEVICE float2 mean(float2 value, int turn) const {
    __shared__ float2 warps[2][kMaxThreads / kWarpSize];
    value = sum_lanes(value, min(size, kWarpSize));
    if (size > kWarpSize) {
      if (threadIdx.x % kWarpSize == 0) warps[turn][threadIdx.x / kWarpSize] = value;
      __syncthreads();
      const int count = size / kWarpSize;
      value = {};
      for (int i = 0; i < count; ++i) value = value + warps[turn][number * count + i];
    }
    return {value.x / (columns * 8), value.y / (columns * 8)};
  }
};

CORTADO_DEVICE void load_channels(const Vector& vector, int column, float absent, float (&to)[8]) {
  if (vector.data != nullptr) return Octet<float>::load(vector.data + column * 8).unpack(to);
#pragma unroll
  for (float& value : to) value = absent;
}

template <class T, int kOctets>
__global__ void __launch_bounds__(kMaxThreads, 2)
    rows_norm_forward(int team_size, Settings s, OctetRows<T> xs, OctetRows<T> ys,
                      OctetRows<T> addends, OctetRows<T> sums) {
  const RowTeam<kOctets> team{team_size, static_cast<int>(s.shape.channels / 8)};
  const int64_t row = int64_t{blockIdx.x} * team.teams + team.number;
  const bool active = row < s.shape.samples;
  wait_for_previous_kernel();
  Octet<T> held[kOctets] = {};
  team.share(active, [&](int k, int column) { held[k] = xs.load(row, column); });
  if (addends) {
    Octet<T> added[kOctets] = {};
    team.share(active, [&](int k, int column) { added[k] = addends.load(row, column); });
    team.share(active, [&](int k, int column) {
      float x[8];
      held[k].unpack(x);
      sums.store(row, column, held[k] = plus(x, added[k]));
    });
  }

  // The means of x - centre and of its square.
  const auto moments = [&](float centre, int turn) {
    float2 sums = {};
    team.share(active, [&](int k, int /*column*/) {
      float x[8];
      held[k].unpack(x);
#pragma unroll
      for (const float value : x)
        sums = sums + float2{value - centre, (value - centre) * (value - centre)};
    });
    return team.mean(sums, turn);
  };
  const float centre = s.centred ? moments(0, 0).x : 0;
  const float2 about_centre = moments(centre, 1);
  const float mean = s.centred ? centre + about_centre.x : 0;
  const float inverse = rsqrtf(about_centre.y + s.epsilon);

  team.share(active, [&](int k, int column) {
    float x[8], scale[8], shift[8];
    held[k].unpack(x);
    load_channels(s.scale, column, 1, scale);
    load_channels(s.shift, column, 0, shift);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = (x[i] - mean) * inverse * scale[i] + shift[i];
    ys.store(row, column, Octet<T>::pack(x));
  });
  if (!active || team.member != 0) return;
  s.mean.set(row, 0, mean);
  s.inverse_deviation.set(row, 0, inverse);
}

// One thread's octets of a tensor, on their way to it through shared memory. It fills and reads
// only slots of its own, so it needs no barrier.
template <class T, int kOctets>
struct IncomingRows {
  static constexpr int kWords = sizeof(T) / 2;
  static constexpr int kSlotsApart = 16 * kWarpSize;
  const T* from;
  int64_t leap;
  uint32_t slots;

  CORTADO_DEVICE IncomingRows(const OctetRows<T>& rows, int64_t row, int column, int64_t step,
                              int tensor)
      : from(rows.at(row, column)),
        leap(step * rows.pitch),
        slots(warp::shared_address(warp::dynamic_shared_memory()) +
              (threadIdx.x / kWarpSize * 3 + tensor) * kOctets * kWords * kSlotsApart +
              lane_index() * 16) {}

  // Starts on the next row. All but the first `octets` become zeros.
  CORTADO_DEVICE void fetch(int octets, int apart) {
#pragma unroll
    for (int i = 0; i < kOctets * kWords; ++i) {
      warp::copy_async<16>(slots + i * kSlotsApart, from + i / kWords * apart + i % kWords * 4,
                           i / kWords < octets);
    }
    from += leap;
  }
  CORTADO_DEVICE void prefetch(int octets, int apart) const {
#pragma unroll
    for (int k = 0; k < kOctets; ++k) {
      if (k < octets) prefetch_to_l2(from + k * apart);
    }
  }
  CORTADO_DEVICE Octet<T> octet(int k) const {
    Octet<T> held;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      held.words[i] = shared_at<uint4>(slots + (k * kWords + i) * kSlotsApart);
    return held;
  }
};

// With d = x - mean and g = dy * scale, dx = (g - mean(g) - d * mean(g d) / variance) / deviation.
// Octets past the end of a row, and rows past the last, are zeros and add nothing.
template <class T, int kOctets>
__global__ void __launch_bounds__(kMaxThreads, 1)
    rows_norm_backward(int team_size, Settings s, OctetRows<T> xs, OctetRows<T> dys,
                       OctetRows<T> dxs, OctetRows<T> addends, float2* parts) {
  const RowTeam<kOctets> team{team_size, static_cast<int>(s.shape.channels / 8)};
  const int64_t rows = s.shape.samples, leap = gridDim.x * team.teams;
  const int own = max(ceil_div(team.columns - team.member, team.size), 0), apart = 8 * team.size;
  int64_t row = blockIdx.x * team.teams + team.number;
  IncomingRows<T, kOctets> next_x(xs, row, team.member, leap, 0),
      next_dy(dys, row, team.member, leap, 1), next_addend(addends, row, team.member, leap, 2);
  float2 next_statistics;
  const auto fetch_inputs = [&](int64_t of) {
    next_x.fetch(of < rows ? own : 0, apart);
    next_dy.fetch(of < rows ? own : 0, apart);
    warp::commit_copies();
    // Two octets a thread in flight would not keep memory busy, so the row after waits in L2.
    if (kOctets * sizeof(T) == 4 && of + leap < rows) {
      next_x.prefetch(own, apart);
      next_dy.prefetch(own, apart);
      const PerGroup& statistic = team.member == 0 ? s.inverse_deviation : s.mean;
      if (team.member < 2 && statistic.data != nullptr)
        prefetch_to_l2(statistic.data + (of + leap) * statistic.sample_step);
    }
    next_statistics =
        of < rows ? float2{s.mean.get(of, 0), s.inverse_deviation.get(of, 0)} : float2{};
  };
  const auto fetch_addend = [&](int64_t of) {
    next_addend.fetch(addends && of < rows ? own : 0, apart);
    warp::commit_copies();
  };
  float2 channel_sums[kOctets][8] = {};
  wait_for_previous_kernel();
  fetch_inputs(row);
  fetch_addend(row);
  for (int turn = 0; row - team.number < rows; row += leap, turn ^= 1) {
    const float mean = next_statistics.x, inverse = next_statistics.y;
    warp::wait_for_copies<1>();
    Octet<T> held_x[kOctets], held_dy[kOctets];
#pragma unroll
    for (int k = 0; k < kOctets; ++k) held_x[k] = next_x.octet(k), held_dy[k] = next_dy.octet(k);
    fetch_inputs(row + leap);
    const auto unpack = [&](int k, float(&d)[8], float(&dy)[8], float(&scale)[8]) {
      held_x[k].unpack(d);
      held_dy[k].unpack(dy);
      load_channels(s.scale, min(k * team.size + team.member, team.columns - 1), 1, scale);
#pragma unroll
      for (float& value : d) value -= mean;
    };

    float2 row_sums = {};
#pragma unroll
    for (int k = 0; k < kOctets; ++k) {
      float d[8], dy[8], scale[8];
      unpack(k, d, dy, scale);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float product = dy[i] * d[i];
        channel_sums[k][i] = channel_sums[k][i] + float2{dy[i], product * inverse};
        row_sums = row_sums + float2{dy[i] * scale[i], product * scale[i]};
      }
    }
    const float2 means = team.mean(row_sums, turn);
    const float level = s.centred ? means.x : 0, slope = means.y * inverse * inverse;
    warp::wait_for_copies<1>();
    T* const dx = dxs.at(row, team.member);
#pragma unroll
    for (int k = 0; k < kOctets; ++k) {
      float d[8], dy[8], scale[8], sum[8];
      unpack(k, d, dy, scale);
      next_addend.octet(k).unpack(sum);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] += (dy[i] * scale[i] - level - d[i] * slope) * inverse;
      if (k < own && row < rows) Octet<T>::pack(sum).store(dx + k * apart);
    }
    fetch_addend(row + leap);
  }

  // The channels' sums take the slots' place, 9 apart for the banks.
  auto* const scratch = reinterpret_cast<float2*>(warp::dynamic_shared_memory());
  warp::wait_for_copies<0>();
  if (!s.wants_channel_sums()) return;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kOctets; ++k) {
#pragma unroll
    for (int i = 0; i < 8; ++i) scratch[threadIdx.x * 9 + i] = channel_sums[k][i];
    __syncthreads();
    float2* to = parts + blockIdx.x * s.shape.channels + k * team.size * 8;
    sum_runs(
        8 * min(team.size, team.columns - k * team.size), team.teams,
        [&](int c, int other) { return scratch[(other * team.size + c / 8) * 9 + c % 8]; },
        [&](int c, float2 sums) { to[c] = sums; });
  }
}

struct RowLayout {
  int octets, team_size = 1, teams;
  int64_t blocks;
  int thread_bytes = 0;  // of shared memory
  int most_threads = kMaxThreads;

  RowLayout(const Shape& s, DataType type, bool forward, const Device& device) {
    // Widths of 3 * 2^k, as most transformers have, would leave a quarter of the threads idle.
    const int64_t columns = s.channels / 8;
    octets = size_of(type) == 2 && columns % 3 == 0 && columns <= 3 * kMaxThreads
                 ? 3
                 : static_cast<int>(kThreadBytes / (8 * size_of(type)));
    // Backward, the channels' sums of four octets crowd the registers.
    if (!forward && octets == 4 && columns <= 2 * kMaxThreads) octets = 2;
    const int64_t threads = ceil_div(columns, octets);
    while (team_size < kWarpSize && team_size < threads) team_size *= 2;
    team_size = static_cast<int>(std::min<int64_t>(round_up(threads, team_size), 2 * kMaxThreads));
    if (!forward) {
      thread_bytes = 3 * octets * 8 * static_cast<int>(size_of(type));
      const auto fitting = static_cast<int>(device.shared_bytes - 1024) / thread_bytes;
      most_threads = std::min(fitting / kWarpSize * kWarpSize, kMaxThreads);
    }
    teams = std::max((forward ? kMaxThreads / 4 : most_threads) / team_size, 1);
    blocks = ceil_div(s.samples, teams);
    if (!forward) blocks = std::min<int64_t>(blocks, device.processors);
  }

  Launch launch() const {
    return {.grid = static_cast<unsigned>(blocks),
            .block = static_cast<unsigned>(teams * team_size),
            .shared_bytes = static_cast<size_t>(teams * team_size * thread_bytes),
            .early = true};
  }
};

template <class T, int kOctets>
void run(const AddingNormForward& all, const RowLayout& layout, const Arguments& args) {
  const GroupNormForward& p = all.norm;
  launch(rows_norm_forward<T, kOctets>, layout.launch(), args.stream, layout.team_size, {p, args},
         {args, p.x}, {args, p.y}, {args, all.addend}, {args, all.sum});
}

template <class T, int kOctets>
void run(const AddingNormBackward& all, const RowLayout& layout, const Arguments& args) {
  const GroupNormBackward& p = all.norm;
  auto* parts = static_cast<float2*>(args.workspace);
  launch(rows_norm_backward<T, kOctets>, layout.launch(), args.stream, layout.team_size, {p, args},
         {args, p.x}, {args, p.dy}, {args, p.dx}, {args, all.addend}, parts);
  merge_channel_sums({p, args}, parts, layout.blocks, args.stream);
}

template <class P>
Offer offer_rows(const P& all, const Device& device, std::initializer_list<Tensor> operands,
                 bool sums_channels) {
  constexpr bool kForward = std::is_same_v<P, AddingNormForward>;
  const auto& p = all.norm;
  const Shape s(p);
  if (s.groups != 1 || s.pixels != 1) return decline("a sample is not one row of one group");
  if (std::string reason = why_not_octets(operands); !reason.empty()) return decline(reason);
  const RowLayout layout(s, p.x.type, kForward, device);
  if (layout.team_size > layout.most_threads) return decline("a row does not fit in a block");
  if (layout.blocks > INT32_MAX) return decline("there are too many rows");
  const auto kernel = [=](const Arguments& args) {
    dispatch_floating(p.x.type, [&]<class T>(T) {
      constexpr int kMost = kThreadBytes / sizeof(Octet<T>);
      if (layout.octets == kMost) return run<T, kMost>(all, layout, args);
      if (layout.octets == 3) return run<T, std::min(kMost, 3)>(all, layout, args);
      run<T, kForward ? kMost : 2>(all, layout, args);
    });
  };
  return offer(streaming_seconds(all, device, 0.9) + (sums_channels ? kLaunchSeconds : 0), kernel,
               sums_channels ? layout.blocks * s.channels * sizeof(float2) : 0);
}

}  // namespace

Offer rows_adding_forward(const AddingNormForward& p, const Device& device) {
  const GroupNormForward& norm = p.norm;
  return offer_rows(p, device, {norm.x, norm.y, norm.scale, norm.shift, p.addend, p.sum}, false);
}

Offer rows_adding_backward(const AddingNormBackward& p, const Device& device) {
  const GroupNormBackward& norm = p.norm;
  return offer_rows(p, device, {norm.x, norm.dy, norm.dx, norm.scale, p.addend},
                    norm.dscale || norm.dshift);
}

Offer rows_forward(const GroupNormForward& p, const Device& device) {
  return rows_adding_forward({p}, device);
}

Offer rows_backward(const GroupNormBackward& p, const Device& device) {
  return rows_adding_backward({p}, device);
}

}  // namespace cortado::group_norm
