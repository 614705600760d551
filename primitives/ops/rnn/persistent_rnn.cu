// All steps of a 16-bit layer in one launch, on tensor cores (mma.sync).
//
// A block owns 16 units of 16 or 32 sequences. It keeps their states in registers, and its slice of
// u in shared memory: 32 G H bytes, so 128 KiB for an LSTM of 1024 units. The blocks that share
// sequences are a team. At each step they
//   1. publish what u multiplies (h, or the gradient of b) in a small buffer that stays in L2;
//   2. meet, and meanwhile store the last step's results and load the next one's inputs;
//   3. multiply: each of 8 warps takes an eighth of the sum, straight from L2 into its fragments;
//   4. add the warps' parts through shared memory, and run the cell, a thread a unit.
// Barriers: a Meeting of the team at each step, and a __syncthreads() once the warps' parts are
//   written. The buffer has two halves, used in turn, so the one meeting also keeps a fast block
//   from overwriting what a slow one still reads.
//
// Both factors are stored as 16 x 16 tiles in which lane l finds its fragment at byte 16 l.
#include <algorithm>

#include "cuda/cooperative.cuh"
#include "cuda/sm80/warp.cuh"
#include "ops/rnn/engines.hpp"
#include "ops/rnn/stack.hpp"
#include "ops/rnn/unit.cuh"

namespace cortado::rnn {
namespace {

constexpr int kSide = 16;
constexpr int kTile = kSide * kSide;  // elements, and also the threads of a block
constexpr int kWarps = kTile / kWarpSize;
constexpr int kLoadsInFlight = 16;  // of 16 bytes, a thread
constexpr int kMeetingWords = 32;   // a cache line each, so that teams do not slow each other

// A fragment's rows g and g + 8 stand for rows 2 g and 2 g + 1 of the tile, so that the threads of
// a warp, which hold two rows, write 64 consecutive bytes.
CORTADO_DEVICE int place_in_tile(int row, int depth) {
  return row / 2 * 32 + depth % 8 / 2 * 8 + depth / 8 * 4 + row % 2 * 2 + depth % 2;
}

// The same for a tile of sums. Neither its writers nor its readers meet in a bank.
CORTADO_DEVICE int place_of_sum(int row, int column) {
  return row % 2 * (kTile / 2) + (row / 2 ^ row % 2) * kSide + column;
}

struct Parameters {
  Sweep sweeps[2];
  int first_team;  // of this launch; teams count through the batch, and then the directions
  int teams_per_sweep;
  unsigned* meetings;
  void* published;
};

// The forward product gives a tile of sums for each gate. The backward one gives one tile, and
// its sum is longer instead.
template <class T, int kRowTiles, bool kForward>
struct Block {
  static constexpr int kMaxColumnTiles = kForward ? kMaxGates : 1;

  const Sweep& s;
  int gates, depth_tiles, column_tiles;
  int row = threadIdx.x / kSide, column = threadIdx.x % kSide;
  int first_sequence;
  Meeting meeting;
  T* published;  // [half][depth tile][row tile]
  T* weights;    // [depth tile][column tile]
  float* parts;  // [warp][row tile][column tile]
  Unit<T> units[kRowTiles] = {};

  CORTADO_DEVICE Block(const Parameters& p, int team)
      : s(p.sweeps[team / p.teams_per_sweep]),
        gates(Slots(s.cell).gates),
        depth_tiles(gridDim.x * (kForward ? 1 : gates)),
        column_tiles(kForward ? gates : 1),
        first_sequence(team % p.teams_per_sweep * kRowTiles * kSide),
        meeting{p.meetings + team * kMeetingWords},
        published(static_cast<T*>(p.published) + blockIdx.y * 2 * depth_tiles * kRowTiles * kTile),
        weights(reinterpret_cast<T*>(warp::dynamic_shared_memory())),
        parts(reinterpret_cast<float*>(weights + gridDim.x * gates * kTile)) {
    for_each_unit([&](Unit<T>& unit, int i) {
      unit.open(s, first_sequence + i * kSide + row, blockIdx.x * kSide + column, true);
    });
    load_weights();
  }

  // Visits this thread's units that exist. The others stay all zero.
  template <class F>
  CORTADO_DEVICE void for_each_unit(const F& visit) {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      if (first_sequence + i * kSide + row < s.batch && blockIdx.x * kSide + column < s.units) {
        visit(units[i], i);
      }
    }
  }

  // In both passes tile (block b, gate g) is at b G + g. The first meeting orders these writes.
  CORTADO_DEVICE void load_weights() const {
    const int place = kForward ? place_in_tile(row, column) : place_in_tile(column, row);
    for (int gate = 0; gate < gates; ++gate) {
#pragma unroll 8
      for (int other = 0; other < gridDim.x; ++other) {
        const int to = (kForward ? blockIdx.x : other) * kSide + row;
        const int from = (kForward ? other : blockIdx.x) * kSide + column;
        const bool exists = to < s.units && from < s.units;
        weights[(other * gates + gate) * kTile + place] =
            exists ? __ldg(&s.u.at<T>(0, gate * s.units + to, from)) : T{};
      }
    }
  }

  CORTADO_DEVICE T* tile_of(int round, int depth_tile, int row_tile) const {
    return published + ((round % 2 * depth_tiles + depth_tile) * kRowTiles + row_tile) * kTile;
  }
  CORTADO_DEVICE void publish(int round, int depth_tile, int row_tile, float value) const {
    tile_of(round, depth_tile, row_tile)[place_in_tile(row, column)] = value;
  }

  // Waits for what the team published in this round, and leaves each warp's sums in `parts`.
  CORTADO_DEVICE void multiply(int round) const {
    constexpr int kAhead = kLoadsInFlight / kRowTiles;
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    float sums[kRowTiles][kMaxColumnTiles][2][4] = {};  // [2]: even and odd columns
    uint4 ahead[kAhead][kRowTiles];
    const auto load = [&](uint4(&to)[kRowTiles], int depth_tile) {
      if (depth_tile >= depth_tiles) return;
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        to[i] = __ldcg(reinterpret_cast<const uint4*>(tile_of(round, depth_tile, i)) + lane);
      }
    };

    meeting.wait((round + 1) * gridDim.x);
#pragma unroll
    for (int k = 0; k < kAhead; ++k) load(ahead[k], warp + k * kWarps);
    for (int first = warp; first < depth_tiles; first += kAhead * kWarps) {
#pragma unroll
      for (int k = 0; k < kAhead; ++k) {
        const int depth_tile = first + k * kWarps;
        if (depth_tile >= depth_tiles) break;
#pragma unroll
        for (int j = 0; j < kMaxColumnTiles; ++j) {
          if (j >= column_tiles) break;
          const uint4 b = reinterpret_cast<const uint4*>(weights + (depth_tile * column_tiles + j) *
                                                                       kTile)[lane];
#pragma unroll
          for (int i = 0; i < kRowTiles; ++i) {
            const uint4& a = ahead[k][i];
            warp::multiply<T>(sums[i][j][0], {a.x, a.y, a.z, a.w}, b.x, b.z);
            warp::multiply<T>(sums[i][j][1], {a.x, a.y, a.z, a.w}, b.y, b.w);
          }
        }
        load(ahead[k], depth_tile + kAhead * kWarps);
      }
    }

#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int j = 0; j < kMaxColumnTiles; ++j) {
        const auto& [even, odd] = sums[i][j];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float* to = part(warp, i, j) + place_of_sum(lane / 4 * 2 + half, lane % 4 * 4);
          *reinterpret_cast<float4*>(to) = {even[2 * half], odd[2 * half], even[2 * half + 1],
                                            odd[2 * half + 1]};
        }
      }
    }
    __syncthreads();  // the next meeting keeps `parts` until all have read it
  }

  CORTADO_DEVICE float* part(int warp, int row_tile, int column_tile) const {
    return parts + ((warp * kRowTiles + row_tile) * kMaxColumnTiles + column_tile) * kTile;
  }
  // This thread's element of the product.
  CORTADO_DEVICE float product(int row_tile, int column_tile) const {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      sum += part(warp, row_tile, column_tile)[place_of_sum(row, column)];
    }
    return sum;
  }
};

template <class T, int kRowTiles>
__global__ void __launch_bounds__(kTile, 1)
    persistent_rnn_forward(const __grid_constant__ Parameters p) {
  Block<T, kRowTiles, true> block(p, p.first_team + blockIdx.y);
  const Sweep& s = block.s;
  const Slots layout(s.cell);
  float offsets[kRowTiles][kMaxSlots] = {};
  float links[kRowTiles];
  block.for_each_unit([&](Unit<T>& unit, int i) {
#pragma unroll
    for (int j = 0; j < kMaxSlots; ++j) {
      if (j < layout.sums()) offsets[i][j] = s.offset(layout, j, unit.n, unit.unit);
    }
    unit.scale(s.link(0, unit.n, unit.length));
  });

  for (int step = 0; step < s.steps; ++step) {
    const int t = s.time(step);
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) block.publish(step, blockIdx.x, i, block.units[i].state.h);
    block.meeting.arrive();
    block.for_each_unit([&](Unit<T>& unit, int i) {
      if (step > 0) unit.store_step(s, s.time(step - 1));
      unit.store_entering(s, t);
      unit.load_slots(s, t, layout.gates);
      links[i] = s.link(step + 1, unit.n, unit.length);
    });
    block.multiply(step);
    block.for_each_unit([&](Unit<T>& unit, int i) {
      unit.step_forward(s, t, [&](int j) {
        return offsets[i][j] + (j < layout.recurrent ? 0 : block.product(i, j - layout.recurrent));
      });
      unit.scale(links[i]);
    });
  }
  block.for_each_unit([&](Unit<T>& unit, int /*i*/) {
    unit.store_step(s, s.time(s.steps - 1));
    unit.close(s);
  });
}

template <class T, int kRowTiles>
__global__ void __launch_bounds__(kTile, 1)
    persistent_rnn_backward(const __grid_constant__ Parameters p) {
  Block<T, kRowTiles, false> block(p, p.first_team + blockIdx.y);
  const Sweep& s = block.s;
  const Slots layout(s.cell);
  float links[kRowTiles];
  block.for_each_unit([&](Unit<T>& unit, int /*i*/) { unit.load_step(s, s.time(s.steps - 1)); });

  for (int round = 0; round < s.steps; ++round) {
    const int step = s.steps - 1 - round, t = s.time(step);
    block.for_each_unit([&](Unit<T>& unit, int /*i*/) { unit.step_backward(s, t); });
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int j = 0; j < kMaxSlots; ++j) {
        if (j < layout.recurrent || j >= layout.sums()) continue;
        block.publish(round, blockIdx.x * layout.gates + j - layout.recurrent, i,
                      block.units[i].slots[j]);
      }
    }
    block.meeting.arrive();
    block.for_each_unit([&](Unit<T>& unit, int i) {
      unit.store_slots(s, s.dgates, t);
      if (step > 0) unit.load_step(s, s.time(step - 1));
      links[i] = s.link(step, unit.n, unit.length);
    });
    block.multiply(round);
    block.for_each_unit([&](Unit<T>& unit, int i) {
      unit.state.h += block.product(i, 0);
      unit.scale(links[i]);
    });
  }
  block.for_each_unit([&](Unit<T>& unit, int /*i*/) { unit.close(s); });
}

// How a layer is cut into blocks. Teams that do not fit beside the others wait for a later launch.
struct Layout {
  int row_tiles;
  int team_blocks, teams_per_sweep, teams, teams_per_launch;
  size_t shared_bytes;
  size_t step_bytes;  // what a team publishes at each step, and so what each of its blocks reads

  Layout(const Shape& s, const Device& device, int row_tiles, bool forward)
      : row_tiles(row_tiles),
        team_blocks(static_cast<int>(ceil_div(s.units, kSide))),
        teams_per_sweep(static_cast<int>(ceil_div(s.batch, row_tiles * kSide))),
        teams(teams_per_sweep * static_cast<int>(s.directions)),
        teams_per_launch(std::min(teams, device.processors / team_blocks)) {
    const size_t tiles = size_t{1} * team_blocks * s.slots.gates;
    shared_bytes = (tiles * 2 + kWarps * row_tiles * (forward ? kMaxGates : 1) * 4) * kTile;
    step_bytes = (forward ? team_blocks : tiles) * row_tiles * kTile * 2;
  }

  size_t meeting_bytes() const { return sizeof(unsigned) * teams * kMeetingWords; }
  size_t workspace_bytes() const { return meeting_bytes() + 2 * step_bytes * teams_per_launch; }

  double seconds(int64_t steps) const {
    // Fitted on an H100 to LSTMs of 256 to 1024 units.
    constexpr double kStartSeconds = 15e-6, kMeetingSeconds = 1.4e-6, kRowTileSeconds = 1e-6;
    constexpr double kBlockBytesPerSecond = 100e9;
    const double step =
        kMeetingSeconds + row_tiles * kRowTileSeconds + step_bytes / kBlockBytesPerSecond;
    return ceil_div(teams, teams_per_launch) * (kStartSeconds + steps * step);
  }
};

using KernelFunction = void (*)(Parameters);

template <class T, int kRowTiles>
KernelFunction kernel_for(bool forward) {
  return forward ? persistent_rnn_forward<T, kRowTiles> : persistent_rnn_backward<T, kRowTiles>;
}

KernelFunction kernel_for(DataType type, int row_tiles, bool forward) {
  if (type == DataType::bf16) {
    return row_tiles == 1 ? kernel_for<bf16, 1>(forward) : kernel_for<bf16, 2>(forward);
  }
  return row_tiles == 1 ? kernel_for<f16, 1>(forward) : kernel_for<f16, 2>(forward);
}

template <class P>
void run(const P& p, int layer, const Layout& layout, KernelFunction kernel,
         const Arguments& args) {
  Parameters parameters{
      .teams_per_sweep = layout.teams_per_sweep,
      .meetings = static_cast<unsigned*>(args.workspace),
      .published = static_cast<std::byte*>(args.workspace) + layout.meeting_bytes()};
  for (int direction = 0; direction < Shape(p.rnn).directions; ++direction) {
    parameters.sweeps[direction] = Sweep(p, args, layer, direction);
  }
  args.stream.fill(args.workspace, 0, layout.meeting_bytes());
  for (int& first = parameters.first_team; first < layout.teams; first += layout.teams_per_launch) {
    const dim3 grid(layout.team_blocks, std::min(layout.teams_per_launch, layout.teams - first));
    launch_together(kernel, {grid, kTile, layout.shared_bytes}, args.stream, parameters);
  }
}

template <class P>
Offer persistent(const P& p, const Device& device) {
  constexpr bool kForward = std::is_same_v<P, RnnForward>;
  const Shape s(p.rnn);
  if (p.rnn.x.type == DataType::f32) return decline("it takes only f16 and bf16");
  if (const std::string why = obstacle_to_mma(device, p.rnn.x.type); !why.empty())
    return decline(why);
  if (s.steps * s.batch * s.units == 0) return decline("there is nothing to step");
  Offer offered{.declined = "u does not fit in the multiprocessors' shared memory"};
  for (const int row_tiles : {1, 2}) {
    const Layout layout(s, device, row_tiles, kForward);
    if (layout.teams_per_launch == 0 || layout.shared_bytes > device.shared_bytes) continue;
    const KernelFunction kernel = kernel_for(p.rnn.x.type, row_tiles, kForward);
    offered.candidates.push_back(stack(p, device, [&](int layer) -> Candidate {
      return {.config = std::to_string(row_tiles * kSide) + "x16",
              .seconds = layout.seconds(s.steps),
              .workspace_bytes = layout.workspace_bytes(),
              .build = [=]() -> Kernel {
                allow_all_shared_memory(kernel, device);
                return [=](const Arguments& args) { run(p, layer, layout, kernel, args); };
              }};
    }));
  }
  return offered;
}

}  // namespace

Offer persistent_forward(const RnnForward& p, const Device& device) {
  return persistent(p, device);
}

Offer persistent_backward(const RnnBackward& p, const Device& device) {
  return persistent(p, device);
}

}  // namespace cortado::rnn
