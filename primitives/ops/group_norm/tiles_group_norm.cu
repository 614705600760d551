// Group and instance norm of gapless tensors, channels last or packed, reading each value once.
//
// A slab is one sample's strip of whole groups. A crew of blocks shares its pixels: each block
// copies its tile to shared memory and sums it, the crew meets to add the sums, and each block
// writes its tile's results. Several blocks share a multiprocessor, so some copy while others wait.
// If a slab is larger than all of the shared memory, the excess is read a second time.
//
// Blocks draw tickets as they start, and a crew is a run of tickets. So only the newest crew can
// lack members, and as a crew is at most half of the blocks that fit, the rest of it will start.
//
// Crews that started together would all copy, all wait and all write together, and memory would
// idle while they wait. So the first ones start one after another, at the pace that memory can
// serve them, which saves up to a seventh of the time on an H200.
//
// A thread stays in one column and goes down the rows. Channels last, a column is eight channels
// and a row is a pixel. Packed, a column is one channel and a row is eight pixels.
#include <numeric>

#include "cuda/cooperative.cuh"
#include "cuda/sm80/warp.cuh"
#include "ops/group_norm/sums.cuh"
#include "runtime/occupancy.hpp"

namespace cortado::group_norm {
namespace {

constexpr int kMostBlocksPerProcessor = 3;

struct Layout {
  bool packed;
  int columns, lanes;    // a block has lanes threads in each column
  int channels, groups;  // of a strip
  int rows, rows_per_block;
  int kept;  // the rows that a thread has room for in shared memory
  int strips, crew_size;
  int64_t row_step, column_step;
  int first_crews;     // those that find room at once
  int stagger_cycles;  // from the start of one of them to the next

  // Shared memory holds the tiles, then these pairs: by thread, two by channel, and two by group.
  CORTADO_HOST_DEVICE int pairs() const { return (lanes + 2) * channels + 2 * groups; }
};

// What one launch works on.
struct Workspace {
  int64_t first_slab;
  unsigned* counters;     // the stream's: the tickets, and then a meeting for each slab
  float2* group_parts;    // [slab][block][group]
  float2* channel_parts;  // [sample][block][channel]
};

// This block's number within the launch.
CORTADO_DEVICE unsigned draw_ticket(const Layout& l, const Workspace& workspace) {
  wait_for_previous_kernel();
  if (l.crew_size == 1) return blockIdx.x;
  __shared__ unsigned ticket;
  if (threadIdx.x == 0) ticket = atomicInc(workspace.counters, gridDim.x - 1);
  __syncthreads();
  return ticket;
}

// kInputs counts the tensors that are read: x, or x and dy.
template <class T, int kInputs>
struct Block {
  using Values = float[kInputs][8];
  static constexpr int kWords = sizeof(Octet<T>) / sizeof(uint4);

  const Layout& l;
  const Shape& shape;
  const Workspace& workspace;
  unsigned ticket = draw_ticket(l, workspace);
  int crew = ticket / l.crew_size, place = ticket % l.crew_size;
  int column = l.packed ? threadIdx.x / l.lanes : threadIdx.x % l.columns;
  int lane = l.packed ? threadIdx.x % l.lanes : threadIdx.x / l.columns;
  bool active = threadIdx.x < l.columns * l.lanes;
  int first_row = place * l.rows_per_block + lane;
  int rows =
      active ? ceil_div(max(min(l.rows, (place + 1) * l.rows_per_block) - first_row, 0), l.lanes)
             : 0;

  uint4* tiles = reinterpret_cast<uint4*>(warp::dynamic_shared_memory());
  float2* by_thread = reinterpret_cast<float2*>(tiles + l.kept * kInputs * kWords * kBlockThreads);
  float2* by_channel = by_thread + l.lanes * l.channels;
  float2* affine = by_channel + l.channels;  // each channel's scale and shift
  float2* by_group = affine + l.channels;
  float2* statistics = by_group + l.groups;  // each group's centre and inverse deviation

  int64_t slab, sample, start;  // start: the offset of row 0 of this thread's column
  int first_channel, first_group;

  // Starts to copy this thread's part of the slab.
  CORTADO_DEVICE void open(const Settings& s, const T* const (&inputs)[kInputs]) {
    if (workspace.first_slab == 0 && crew < l.first_crews) {
      const int64_t turn = clock64() + int64_t{crew} * l.stagger_cycles;
      while (clock64() < turn) __nanosleep(100);
    }
    slab = sample = workspace.first_slab + crew;
    const auto strip = static_cast<int>(split_index(sample, l.strips));
    first_channel = strip * l.channels;
    first_group = strip * l.groups;
    start = sample * shape.channels * shape.pixels + (strip * l.columns + column) * l.column_step;
    for (int k = 0; k < min(rows, l.kept); ++k) {
#pragma unroll
      for (int i = 0; i < kInputs * kWords; ++i) {
        const uint4* from = reinterpret_cast<const uint4*>(inputs[i / kWords] + offset(k));
        warp::copy_async<16>(word(k, i), from + i % kWords, true);
      }
    }
    warp::commit_copies();
    for (int c = threadIdx.x; c < l.channels; c += kBlockThreads) {
      affine[c] = {s.scale.value_or(first_channel + c, 1), s.shift.value_or(first_channel + c, 0)};
    }
  }
  CORTADO_DEVICE int64_t offset(int k) const {
    return start + (first_row + k * l.lanes) * l.row_step;
  }
  CORTADO_DEVICE uint4* word(int k, int i) const {
    return tiles + (k * kInputs * kWords + i) * kBlockThreads + threadIdx.x;
  }

  // Calls visit(offset, values) for this thread's rows. It reads only its own copies.
  template <class F>
  CORTADO_DEVICE void for_each_row(const T* const (&inputs)[kInputs], const F& visit) const {
    warp::wait_for_copies<0>();
    Octet<T> octets[kInputs];
    const auto finish = [&](int k) {
      Values values;
#pragma unroll
      for (int i = 0; i < kInputs; ++i) octets[i].unpack(values[i]);
      visit(offset(k), values);
    };
#pragma unroll 4
    for (int k = 0; k < min(rows, l.kept); ++k) {
#pragma unroll
      for (int i = 0; i < kInputs * kWords; ++i) octets[i / kWords].words[i % kWords] = *word(k, i);
      finish(k);
    }
#pragma unroll 1
    for (int k = l.kept; k < rows; ++k) {
#pragma unroll
      for (int i = 0; i < kInputs; ++i) octets[i] = Octet<T>::load(inputs[i] + offset(k));
      finish(k);
    }
  }

  // Calls visit(i, channel, group) for the 8 places of this thread's octets. Both count from the
  // strip's start.
  template <class F>
  CORTADO_DEVICE void for_each_place(const F& visit) const {
    const int span = static_cast<int>(shape.group_channels);
    int channel = !active ? 0 : l.packed ? column : column * 8;
    int group = channel / span;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      visit(i, channel, group);
      if (!l.packed && ++channel == (group + 1) * span) ++group;
    }
  }

  // Adds the threads' sums into by_channel, and those into by_group. Backward, each is weighed by
  // its scale there.
  CORTADO_DEVICE void sum_block(float2 (&sums)[8]) const {
    if (active && l.packed) {
#pragma unroll
      for (int i = 1; i < 8; ++i) sums[0] = sums[0] + sums[i];
      by_thread[lane * l.channels + column] = sums[0];
    } else if (active) {
#pragma unroll
      for (int i = 0; i < 8; ++i) by_thread[threadIdx.x * 8 + i] = sums[i];
    }
    __syncthreads();
    sum_runs(
        l.channels, l.lanes, [&](int c, int other) { return by_thread[other * l.channels + c]; },
        [&](int c, float2 sum) { by_channel[c] = sum; });
    const int span = static_cast<int>(shape.group_channels);
    const auto weighted = [&](int group, int i) {
      const int c = group * span + i;
      const float weight = kInputs == 2 ? affine[c].x : 1;
      return float2{by_channel[c].x * weight, by_channel[c].y * weight};
    };
    sum_runs(l.groups, span, weighted, [&](int group, float2 sum) { by_group[group] = sum; });
  }

  // Adds by_group over the crew.
  CORTADO_DEVICE void sum_crew() const {
    if (l.crew_size == 1) return;
    float2* parts = workspace.group_parts + slab * l.crew_size * l.groups;
    for_each_group([&](int group) { parts[place * l.groups + group] = by_group[group]; });
    const Meeting meeting{workspace.counters + 1 + crew};
    meeting.arrive();
    meeting.wait(l.crew_size);
    meeting.leave(l.crew_size);
    sum_runs(
        l.groups, l.crew_size,
        [&](int group, int other) { return __ldcg(parts + other * l.groups + group); },
        [&](int group, float2 sum) { by_group[group] = sum; });
  }

  template <class F>
  CORTADO_DEVICE void for_each_group(const F& visit) const {
    for (int group = threadIdx.x; group < l.groups; group += kBlockThreads) visit(group);
  }
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kMostBlocksPerProcessor)
    tiles_norm_forward(const __grid_constant__ Layout l, const __grid_constant__ Settings s,
                       const __grid_constant__ Workspace workspace, const T* x, T* y) {
  Block<T, 1> block{l, s.shape, workspace};
  block.open(s, {x});

  // Sums are taken about the mean of the slab's first rows, on which the whole crew agrees.
  float centres[8] = {};
  if (s.centred && block.active && block.lane < l.rows) {
    Octet<T>::load(x + block.start + block.lane * l.row_step).unpack(centres);
  }
  float2 sums[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = {centres[i], 0};
  block.sum_block(sums);
  const float sampled = min(l.lanes, l.rows) * s.shape.group_channels * (l.packed ? 8 : 1);
  block.for_each_group([&](int g) { block.statistics[g].x = block.by_group[g].x / sampled; });
  __syncthreads();
  block.for_each_place([&](int i, int /*channel*/, int g) {
    centres[i] = block.statistics[g].x;
    sums[i] = {};
  });

  block.for_each_row({x}, [&](int64_t /*offset*/, const float(&values)[1][8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float distance = values[0][i] - centres[i];
      sums[i] = sums[i] + float2{distance, distance * distance};
    }
  });
  block.sum_block(sums);
  block.sum_crew();
  block.for_each_group([&](int g) {
    const float share = 1.0F / s.shape.group_size();
    const float drift = s.centred ? block.by_group[g].x * share : 0;
    const float variance = block.by_group[g].y * share - drift * drift;
    const float2 found = block.statistics[g] = {block.statistics[g].x + drift,
                                                rsqrtf((variance < 0 ? 0 : variance) + s.epsilon)};
    if (block.place != 0) return;
    s.mean.set(block.sample, block.first_group + g, found.x);
    s.inverse_deviation.set(block.sample, block.first_group + g, found.y);
  });
  __syncthreads();

  float slopes[8], levels[8];
  block.for_each_place([&](int i, int c, int g) {
    centres[i] = block.statistics[g].x;
    slopes[i] = block.statistics[g].y * block.affine[c].x;
    levels[i] = block.affine[c].y;
  });
  block.for_each_row({x}, [&](int64_t offset, float(&values)[1][8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[0][i] = (values[0][i] - centres[i]) * slopes[i] + levels[i];
    Octet<T>::pack(values[0]).store(y + offset);
  });
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kMostBlocksPerProcessor - 1)
    tiles_norm_backward(const __grid_constant__ Layout l, const __grid_constant__ Settings s,
                        const __grid_constant__ Workspace workspace, const T* x, const T* dy,
                        T* dx) {
  Block<T, 2> block{l, s.shape, workspace};
  block.open(s, {x, dy});
  block.for_each_group([&](int g) {
    block.statistics[g] = {s.mean.get(block.sample, block.first_group + g),
                           s.inverse_deviation.get(block.sample, block.first_group + g)};
  });
  __syncthreads();
  float centres[8];
  block.for_each_place([&](int i, int /*channel*/, int g) { centres[i] = block.statistics[g].x; });

  float2 sums[8] = {};
  block.for_each_row({x, dy}, [&](int64_t /*offset*/, const float(&values)[2][8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[i] = sums[i] + float2{values[1][i], values[1][i] * (values[0][i] - centres[i])};
    }
  });
  block.for_each_place([&](int i, int /*channel*/, int g) { sums[i].y *= block.statistics[g].y; });
  block.sum_block(sums);
  block.sum_crew();
  if (s.wants_channel_sums()) {
    float2* to = workspace.channel_parts + block.first_channel +
                 (block.sample * l.crew_size + block.place) * s.shape.channels;
    for (int c = threadIdx.x; c < l.channels; c += kBlockThreads) to[c] = block.by_channel[c];
  }

  float gains[8], slopes[8], levels[8];
  const float share = 1.0F / s.shape.group_size();
  block.for_each_place([&](int i, int c, int g) {
    const float inverse = block.statistics[g].y;
    gains[i] = inverse * block.affine[c].x;
    slopes[i] = block.by_group[g].y * share * inverse * inverse;
    levels[i] = s.centred ? block.by_group[g].x * share * inverse : 0;
  });
  block.for_each_row({x, dy}, [&](int64_t offset, float(&values)[2][8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[1][i] = values[1][i] * gains[i] - levels[i] - (values[0][i] - centres[i]) * slopes[i];
    }
    Octet<T>::pack(values[1]).store(dx + offset);
  });
}

// The columns of a strip, or 0 if a block is too narrow for one. It is the narrowest that reads
// whole cache lines and fills at least half of a tile.
int strip_columns(const Shape& s, bool packed, int64_t rows, int64_t octet_bytes,
                  int64_t tile_octets) {
  const int64_t all = packed ? s.channels : s.channels / 8;
  const int64_t unit = packed ? s.group_channels : std::lcm(s.group_channels, 8) / 8;
  int64_t chosen = 0;
  for (int64_t columns = unit; columns <= kBlockThreads / 2; columns += unit) {
    if (all % columns != 0) continue;
    chosen = columns;
    if ((packed || columns * octet_bytes >= 128) && 2 * columns * rows >= tile_octets) break;
  }
  return static_cast<int>(chosen);
}

// A layout, and what it takes to launch it.
struct Tiling {
  Layout l{};
  int64_t slabs = 0;
  size_t shared_bytes = 0;  // 0 if there is no such layout
  size_t group_bytes = 0, channel_bytes = 0;

  Tiling(const Shape& s, const Tensor& x, bool packed, int inputs, int blocks_per_processor,
         const Device& device) {
    // The ticket takes some of a block's share.
    const auto room =
        static_cast<int64_t>(block_share(device, blocks_per_processor)) / 128 * 128 - 128;
    const auto octet_bytes = static_cast<int64_t>(8 * size_of(x.type));
    l.packed = packed;
    l.rows = static_cast<int>(packed ? s.pixels / 8 : s.pixels);
    l.columns = strip_columns(s, packed, l.rows, octet_bytes, room / (inputs * octet_bytes));
    if (l.columns == 0) return;
    l.lanes = kBlockThreads / l.columns;
    if (packed) l.lanes -= l.lanes % 2;  // whole 32-byte sectors
    l.channels = packed ? l.columns : l.columns * 8;
    l.groups = static_cast<int>(l.channels / s.group_channels);
    l.strips = static_cast<int>(s.channels / l.channels);
    l.row_step = packed ? 8 : s.channels;
    l.column_step = packed ? s.pixels : 8;
    slabs = s.samples * l.strips;

    const int64_t row_bytes = inputs * octet_bytes * kBlockThreads;
    const auto pair_bytes = static_cast<int64_t>(l.pairs() * sizeof(float2));
    const int64_t most_kept = (room - pair_bytes) / row_bytes;
    if (most_kept < 1) return;
    // Crews grow beyond what the slab needs if that puts idle multiprocessors to work.
    const int64_t largest_crew = ceil_div(device.processors * blocks_per_processor, 2);
    const int64_t rounds = ceil_div(l.rows, l.lanes);
    const int64_t wanted = std::max(ceil_div(rounds, most_kept), device.processors / slabs);
    const int64_t thread_rows = ceil_div(rounds, std::min(wanted, largest_crew));
    l.rows_per_block = static_cast<int>(thread_rows * l.lanes);
    l.crew_size = static_cast<int>(ceil_div(rounds, thread_rows));
    l.kept = static_cast<int>(std::min(thread_rows, most_kept));
    shared_bytes = l.kept * row_bytes + pair_bytes;
    if (l.crew_size > 1) group_bytes = slabs * l.crew_size * l.groups * sizeof(float2);

    const int first_crews = device.processors * blocks_per_processor / l.crew_size;
    if (slabs <= first_crews) return;
    constexpr double kCyclesPerSecond = 1.7e9;
    const double moved =
        1.0 * l.crew_size * l.kept * l.lanes * l.columns * octet_bytes * (inputs + 1);
    l.first_crews = first_crews;
    l.stagger_cycles = static_cast<int>(moved / device.bytes_per_second * kCyclesPerSecond);
  }

  float2* channel_parts(const Arguments& args) const {
    return static_cast<float2*>(args.workspace) + group_bytes / sizeof(float2);
  }

  // A launch has as many crews as the stream has counters for.
  template <class Function, class... Pointers>
  void run(Function kernel, const Settings& s, const Arguments& args, Pointers... pointers) const {
    const int64_t most = l.crew_size > 1 ? kStreamCounters - 1 : INT32_MAX;
    for (int64_t first = 0; first < slabs; first += most) {
      const auto blocks = static_cast<unsigned>(std::min(most, slabs - first) * l.crew_size);
      const Workspace workspace{first, stream_counters(args.stream),
                                static_cast<float2*>(args.workspace), channel_parts(args)};
      launch(kernel, {blocks, kBlockThreads, shared_bytes, true}, args.stream, l, s, workspace,
             pointers...);
    }
  }
};

template <class T>
void run(const GroupNormForward& p, const Tiling& tiling, const Arguments& args) {
  tiling.run(tiles_norm_forward<T>, {p, args}, args, args.data<T>(p.x), args.data<T>(p.y));
}

template <class T>
void run(const GroupNormBackward& p, const Tiling& tiling, const Arguments& args) {
  const Settings s(p, args);
  tiling.run(tiles_norm_backward<T>, s, args, args.data<T>(p.x), args.data<T>(p.dy),
             args.data<T>(p.dx));
  merge_channel_sums(s, tiling.channel_parts(args), s.shape.samples * tiling.l.crew_size,
                     args.stream);
}

template <class P>
Offer offer_tiles(const P& p, const Device& device, std::initializer_list<Tensor> operands,
                  bool sums_channels) {
  const Shape s(p);
  const int inputs = static_cast<int>(operands.size()) - 1;
  if (s.samples == 0) return decline("the input is empty");
  if (std::max({s.samples, s.channels, s.pixels}) > 1 << 30) return decline("an axis is too long");
  if (!std::ranges::all_of(operands, [](const Tensor& t) { return t.alignment() == 16; })) {
    return decline("an operand is not aligned to 16 bytes");
  }
  const bool packed = s.pixels % 8 == 0 && std::ranges::all_of(operands, &Tensor::is_packed);
  if (!packed &&
      (s.channels % 8 != 0 || !std::ranges::all_of(operands, &Tensor::is_channels_last))) {
    return decline(
        "the operands are neither packed with 8 n pixels nor channels last with 8 n channels");
  }
  Offer offered{.declined = "a group has too many channels"};
  for (int blocks = 1; blocks <= kMostBlocksPerProcessor + 1 - inputs; ++blocks) {
    Tiling tiling(s, p.x, packed, inputs, blocks, device);
    if (tiling.shared_bytes == 0) continue;
    const int crew_size = tiling.l.crew_size;
    if (sums_channels) tiling.channel_bytes = s.samples * crew_size * s.channels * sizeof(float2);
    // Measured on an H100 and an H200: blocks that work alone gain from company on their
    // multiprocessor, and crews from being small. A block takes some time however little it holds.
    constexpr double kBlockSeconds = 4e-6;
    const double efficiency = crew_size > 1 ? 0.73 - 0.03 * blocks : blocks == 1 ? 0.8 : 0.9;
    const int64_t waves = ceil_div(tiling.slabs * crew_size, device.processors * blocks);
    const double seconds =
        std::max(streaming_seconds(p, device, efficiency), kBlockSeconds * waves);
    offered.candidates.push_back({.config = std::to_string(blocks),
                                  .seconds = seconds + (sums_channels ? kLaunchSeconds : 0),
                                  .workspace_bytes = tiling.group_bytes + tiling.channel_bytes,
                                  .build = ready([=](const Arguments& args) {
                                    dispatch_floating(p.x.type,
                                                      [&]<class T>(T) { run<T>(p, tiling, args); });
                                  })});
  }
  return offered;
}

}  // namespace

Offer tiles_forward(const GroupNormForward& p, const Device& device) {
  return offer_tiles(p, device, {p.x, p.y}, false);
}

Offer tiles_backward(const GroupNormBackward& p, const Device& device) {
  return offer_tiles(p, device, {p.x, p.dy, p.dx}, p.dscale || p.dshift);
}

}  // namespace cortado::group_norm
