// From accumulators to global memory, for fprop and dgrad.
//
// Each warp works alone on its 16 rows of each 64-row block, a slab of up to 64 channels at a time,
// so as a rule __syncwarp() is enough. A slab goes through two layouts:
//
//   1. As accumulators, in FP32: scale, bias, addend. Then it is rounded, activated and staged in
//      the warp's shared memory.
//   2. As rows, a lane holding 8 channels of one pixel: mask or formulas, sums, and 16-byte
//      stores.
//
// A transposed tile has channels for rows and pixels for columns. There each warp stages its 16
// channels into the slabs of all four warps, so the whole warpgroup synchronises.
//
// Rows name their pixels one by one, so tiles may be ragged, two-dimensional or scattered. The
// addend and other images are fetched with cp.async several slabs ahead, across tile boundaries.
//
// A scheduler has only two of these warps, so speed comes from long runs of independent
// instructions. Hence no branch depends on a row: its accesses are predicated instead.
#pragma once

#include "cuda/sm90/barrier.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "ops/conv/sm90/branchless.cuh"
#include "ops/conv/sm90/output.cuh"

namespace cortado::sm90 {

// Where a warp's share of a tile goes.
template <int kBlocks>
struct TilePlace {
  int pixel[kBlocks];  // lane l holds that of row l % 16; -1 if the row is outside the result
  int channel;
  int channel_end;
};

template <class T, int kBlocks, int kColumns, bool kBackward, Extras kExtras,
          bool kTransposed = false>
class Epilogue {
  static constexpr int kWidth = Slabs{kBlocks, kColumns}.width();
  static constexpr int kSlabBytes = Slabs{kBlocks, kColumns}.bytes();
  static constexpr int kDepth = Slabs{kBlocks, kColumns}.depth();
  static constexpr int kAcross = kColumns / kWidth;  // slabs side by side
  static constexpr int kOctets = kWidth / 8;         // lanes that share a row
  static constexpr int kPasses = kOctets / 2;        // a warp covers 32 / kOctets rows in each
  using F = conv::Epilogue;
  static constexpr bool kFormulas = kExtras == Extras::formulas;
  static constexpr bool kFetches = kExtras == Extras::operands || kFormulas;
  static constexpr bool kMasks = kBackward && kExtras == Extras::operands;
  static constexpr bool kSums = kExtras == Extras::moments || kMasks || F::kSums > 0;

 public:
  using Place = TilePlace<kBlocks>;
  // Fetching ahead needs to know the next tile, and sums need a block to stay on the same channels.
  static constexpr bool kNeedsFixedSchedule = kExtras != Extras::none;

  CORTADO_DEVICE Epilogue(const OutputParams& params, uint32_t shared, int warp)
      : p_(params), shared_(shared), warp_(warp), slabs_(shared + warp * params.warp_bytes) {}

  // Call once, with the first tile.
  CORTADO_DEVICE void start(const Place& first) {
#pragma unroll
    for (int i = 0; i < kBlocks * kAcross * kPasses; ++i) mask_[i / kPasses][i % kPasses] = 0xff;
#pragma unroll
    for (int slab = 0; slab < kDepth; ++slab) fetch_operands(first, slab, slab);
  }

  // Call before a tile's main loop, which then hides the latency of these two loads.
  CORTADO_DEVICE void fetch_bias(int channel, int channel_end) {
    if (p_.bias != nullptr) fetch_channels(bias_, p_.bias, channel, channel_end);
    if (scales_addend()) fetch_channels(addend_scales_, p_.addend_scales, channel, channel_end);
  }
  CORTADO_DEVICE void fetch_mask(const Place& place) {
    if constexpr (kMasks) {
      if (p_.mask.data == nullptr) return;
      const uint32_t channel = place.channel + lane_index() % kOctets * 8;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const char* row =
              p_.mask.at(max(spot(place, block * kAcross, pass).pixel, 0), channel / 8);
#pragma unroll
          for (int across = 0; across < kAcross; ++across) {
            uint32_t& byte = mask_[block * kAcross + across][pass];
            byte = load_byte_if(channel + across * kWidth < place.channel_end,
                                row + across * kOctets, byte);
          }
        }
      }
    }
  }

  // `sums` is an Accumulators<kColumns> for each block, or one transposed Accumulators for all.
  template <class Sums>
  CORTADO_DEVICE void write(Sums& sums, const Place& place, const Place& next) {
    constexpr int kCount = kBlocks * kAcross;
#pragma unroll
    for (int slab = 0; slab < kCount; ++slab) {
      if constexpr (kFetches) wait_for_copies<kDepth - 1>();
      sync_stagers();
      if constexpr (kTransposed) {
        stage(&sums.values[slab * kWidth / 2], slab);
      } else {
        stage(&sums[slab / kAcross].values[slab % kAcross * kWidth / 2], slab);
      }
      sync_stagers();
      store_rows(place, slab);
      // A lane refills only the bytes that it has just read itself, so no barrier is needed.
      fetch_operands(slab + kDepth < kCount ? place : next, (slab + kDepth) % kCount, slot_);
      if constexpr (kFetches) slot_ = slot_ + 1 == kDepth ? 0 : slot_ + 1;
    }
  }

  // All consumer warps call this at the end. It leaves one row of partial sums for the block.
  CORTADO_DEVICE void finish(int row, int channel, int channel_end) {
    if constexpr (kFetches) wait_for_copies<0>();
    if constexpr (kSums) {
      if (p_.partial_sums == nullptr) return;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kAcross * 8; ++i) {
        float shifts[8];
        shift_[i / 8].unpack(shifts);
        const double shift = shifts[i % 8];
        const double first = first_[i / 8][i % 8];
        double2 sum{first + count_ * shift,
                    second_[i / 8][i % 8] + shift * (2 * first + count_ * shift)};
#pragma unroll
        for (int distance = kOctets; distance < kWarpSize; distance *= 2) {
          sum.x += __shfl_xor_sync(kAllLanes, sum.x, distance);
          sum.y += __shfl_xor_sync(kAllLanes, sum.y, distance);
        }
        const int column = i / 8 * kWidth + lane_index() * 8 + i % 8;
        if (lane_index() < kOctets) shared_at<double2>(slabs_ + column * sizeof(double2)) = sum;
      }
      static_assert(kColumns * sizeof(double2) <= kSlabBytes);
      sync_first_threads(kConsumerWarps * kWarpSize);
      const int column = threadIdx.x;
      if (column >= kColumns || channel + column >= channel_end) return;
      double2 total{};
      for (int warp = 0; warp < kConsumerWarps; ++warp) {
        const double2 part =
            shared_at<double2>(shared_ + warp * p_.warp_bytes + column * sizeof(double2));
        total = {total.x + part.x, total.y + part.y};
      }
      p_.partial_sums[row * p_.channels + channel + column] = total;
    }
  }

 private:
  // The 8 channels of one pixel that a lane handles in the row layout.
  struct Spot {
    int pixel;
    int channel;
    bool inside;
    uint32_t offset;  // within a slab
  };

  // The 16-byte pieces of a row are permuted, so that neither layout meets a bank conflict.
  CORTADO_DEVICE static uint32_t swizzled(int row, int octet) {
    return row * kWidth * 2 + (octet ^ row * kOctets / 8 % kOctets) * 16;
  }

  CORTADO_DEVICE static Spot spot(const Place& place, int slab, int pass) {
    const int row = pass * (kWarpSize / kOctets) + lane_index() / kOctets;
    const int octet = lane_index() % kOctets;
    const int pixel = __shfl_sync(kAllLanes, place.pixel[slab / kAcross], row);
    const int channel = place.channel + slab % kAcross * kWidth + octet * 8;
    return {pixel, channel, pixel >= 0 && channel < place.channel_end, swizzled(row, octet)};
  }

  CORTADO_DEVICE bool adds() const { return kFetches && p_.addend.data != nullptr; }
  CORTADO_DEVICE bool scales_addend() const {
    return kFetches && !kBackward && p_.addend_scales != nullptr;
  }
  CORTADO_DEVICE bool writes_mask() const {
    return !kBackward && !kFormulas && p_.mask.data != nullptr;
  }
  CORTADO_DEVICE bool reads_x() const { return kMasks && p_.images[0].data != nullptr; }
  CORTADO_DEVICE uint32_t staging(int slot) const {
    return slabs_ + (adds() ? slot * kSlabBytes : 0);
  }
  CORTADO_DEVICE uint32_t image_slab(int image, int slot) const {
    return slabs_ + p_.warp_bytes - (image * kDepth + slot + 1) * kSlabBytes;
  }

  // Rows outside the result get zeros.
  CORTADO_DEVICE void fetch_operands(const Place& place, int slab, int slot) {
    if constexpr (kFetches) {
      Spot spots[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) spots[pass] = spot(place, slab, pass);
      const auto fetch = [&](const PixelRows& from, uint32_t to) {
#pragma unroll
        for (const Spot& at : spots)
          copy_async(to + at.offset, from.at(at.pixel, at.channel * 2), at.inside);
      };
      if (adds()) fetch(p_.addend, staging(slot));
      if (reads_x()) fetch(p_.images[0], image_slab(0, slot));
#pragma unroll
      for (int i = 0; i != F::kImages; ++i) fetch(p_.images[i], image_slab(i, slot));
      commit_copies();
    }
  }

  CORTADO_DEVICE void sync_stagers() const {
    if constexpr (kTransposed) {
      sync_warpgroup(warp_ / 4);
    } else {
      __syncwarp();
    }
  }

  // A warp holds a value for each channel of its tile, two in each lane for each slab across.
  CORTADO_DEVICE void fetch_channels(float2 (&held)[kAcross], const float* from, int channel,
                                     int end) const {
#pragma unroll
    for (int across = 0; across < kAcross; ++across) {
      const int first = channel + (kTransposed ? warp_ % 4 * 16 + lane_index() / 4
                                               : across * kWidth + lane_index() * 2);
      const int second = first + (kTransposed ? 8 : 1);
      held[across] = {__ldg(from + min(first, end - 1)), __ldg(from + min(second, end - 1))};
    }
  }
  // Those for a lane's accumulators i to i + 3.
  CORTADO_DEVICE static float4 spread(float2 held, int i) {
    if constexpr (kTransposed) return {held.x, held.x, held.y, held.y};
    const float even = __shfl_sync(kAllLanes, held.x, i + lane_index() % 4);
    const float odd = __shfl_sync(kAllLanes, held.y, i + lane_index() % 4);
    return {even, odd, even, odd};
  }

  // Where a lane points the matrix instruction that moves pairs i to i + 3.
  CORTADO_DEVICE uint32_t matrix(int i) const {
    const int lane = lane_index();
    if constexpr (kTransposed) {
      return staging(slot_) + (i / 4 - warp_ % 4) * p_.warp_bytes +
             swizzled(lane / 16 * 8 + lane % 8, warp_ % 4 * 2 + lane / 8 % 2);
    } else {
      return staging(slot_) + swizzled(lane % 16, i / 2 + lane / 16);
    }
  }

  CORTADO_DEVICE void stage(float* values, int slab) {
    constexpr int kPairs = kWidth / 4;
    if (p_.bias != nullptr || p_.alpha != 1) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 4) {
        const float4 bias = spread(bias_[slab % kAcross], i);
        const float each[] = {bias.x, bias.y, bias.z, bias.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) values[i + j] = fmaf(values[i + j], p_.alpha, each[j]);
      }
    }
    const auto add = [&](auto scales_at) {
#pragma unroll
      for (int i = 0; i < kPairs; i += 4) {
        uint32_t addend[4];
        kTransposed ? load_transposed(addend, matrix(i)) : load_matrix(addend, matrix(i));
#pragma unroll
        for (int j = 0; j < 4; j += 2) {
          const float4 scales = scales_at(2 * (i + j));
          const float2 upper = unpack_pair<T>(addend[j]);
          const float2 lower = unpack_pair<T>(addend[j + 1]);
          float* sum = values + 2 * (i + j);
          sum[0] = fmaf(upper.x, scales.x, sum[0]);
          sum[1] = fmaf(upper.y, scales.y, sum[1]);
          sum[2] = fmaf(lower.x, scales.z, sum[2]);
          sum[3] = fmaf(lower.y, scales.w, sum[3]);
        }
      }
    };
    if (scales_addend()) {
      add([&](int i) { return spread(addend_scales_[slab % kAcross], i); });
    } else if (const float scale = p_.addend_scale; adds()) {
      add([&](int) { return float4{scale, scale, scale, scale}; });
    }
    uint32_t pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    if (!kBackward && p_.activation != Activation::none) {
#pragma unroll
      for (uint32_t& pair : pairs) pair = Words<T>::at_least(pair, 0);
      if (p_.activation == Activation::relu6) {
#pragma unroll
        for (uint32_t& pair : pairs) pair = Words<T>::at_most(pair, 6);
      }
    }
#pragma unroll
    for (int i = 0; i < kPairs; i += 4)
      kTransposed ? store_transposed(matrix(i), pairs + i) : store_matrix(matrix(i), pairs + i);
  }

  CORTADO_DEVICE void store_rows(const Place& place, int slab) {
    Spot spots[kPasses];
    Octet<T> octets[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      spots[pass] = spot(place, slab, pass);
      octets[pass].words[0] = shared_at<uint4>(staging(slot_) + spots[pass].offset);
    }
    if constexpr (kFormulas) return store_formulas(place, octets, spots, slab % kAcross);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Spot& at = spots[pass];
      uint4& words = octets[pass].words[0];
      if constexpr (kMasks) apply_mask(words, at.inside ? mask_[slab][pass] : 0);
      store_if(at.inside, p_.result.at(at.pixel, at.channel * 2), words);
    }
    if (kMasks && p_.partial_sums != nullptr) add_gradient_sums(octets, spots, slab % kAcross);
    if constexpr (kExtras == Extras::moments) add_moments(octets, spots, slab % kAcross);
    if (!writes_mask()) return;
    const auto store_mask = [&](auto passes) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const Spot& at = spots[pass];
        store_byte_if(at.inside, p_.mask.at(at.pixel, static_cast<uint32_t>(at.channel) / 8),
                      mask_of<T>(octets[pass].words[0], passes));
      }
    };
    using W = Words<T>;
    const uint32_t floor = W::splat(p_.activation == Activation::none ? NAN : 0);
    if (p_.activation == Activation::relu6) {
      store_mask([](uint32_t pair) { return W::above(pair, 0) & W::above(W::splat(6), pair); });
    } else {
      store_mask([&](uint32_t pair) { return W::above(pair, floor); });
    }
  }

  // Registers are too few to hold every slab's channels, so they are prepared again for each.
  CORTADO_DEVICE void store_formulas(const Place& place, const Octet<T> (&octets)[kPasses],
                                     const Spot (&spots)[kPasses], int across) {
    F::Held held[8];
    conv::prepare_channels<F>(held, p_.formulas, min(spots[0].channel, place.channel_end - 8));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Spot& at = spots[pass];
      conv::EpilogueRun<8> run;
      octets[pass].unpack(run.x[0]);
#pragma unroll
      for (int i = 0; i != F::kImages; ++i)
        Octet<T>{{shared_at<uint4>(image_slab(i, slot_) + at.offset)}}.unpack(run.x[1 + i]);
      run.evaluate(held);
#pragma unroll
      for (int i = 0; i <= F::kOutputs; ++i) {
        const Octet<T> y = i == 0 && F::kKeepsResult ? octets[pass] : Octet<T>::pack(run.y[i]);
        const PixelRows& to = i == 0 ? p_.result : p_.outputs[max(i - 1, 0)];
        store_if(at.inside, to.at(at.pixel, at.channel * 2), y.words[0]);
      }
#pragma unroll
      for (int i = 0; i != F::kSums * 8; ++i) {
        float& sum = (i < 8 ? first_ : second_)[across][i % 8];
        if (at.inside) sum += run.y[run.kFirstSum + i / 8][i % 8];
      }
    }
  }

  // The sums of g and g * x. Outside the result both are zero already.
  CORTADO_DEVICE void add_gradient_sums(const Octet<T> (&octets)[kPasses],
                                        const Spot (&spots)[kPasses], int across) {
    const auto add = [&](bool with_x) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        float g[8];
        octets[pass].unpack(g);
#pragma unroll
        for (int i = 0; i < 8; ++i) first_[across][i] += g[i];
        if (!with_x) continue;
        float x[8];
        Octet<T>{{shared_at<uint4>(image_slab(0, slot_) + spots[pass].offset)}}.unpack(x);
#pragma unroll
        for (int i = 0; i < 8; ++i) second_[across][i] = fmaf(g[i], x[i], second_[across][i]);
      }
    };
    reads_x() ? add(true) : add(false);
  }

  // The sums of y - shift and its square. The shift is the lane's first value, so a large mean
  // costs no precision. A row outside the result counts as the shift itself, and so adds nothing.
  CORTADO_DEVICE void add_moments(const Octet<T> (&octets)[kPasses], const Spot (&spots)[kPasses],
                                  int across) {
    Octet<T>& shift = shift_[across];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool inside = spots[pass].pixel >= 0;
      // A transposed tile's slab is two rows of pixels, and the upper may lie between two images.
      if (pass == 0 || (kTransposed && pass == 2))
        shift = select(inside && !shifted_[across], octets[pass], shift);
      shifted_[across] |= inside;
      count_ += across == 0 && inside ? 1 : 0;
      float values[8];
      float shifts[8];
      select(inside, octets[pass], shift).unpack(values);
      shift.unpack(shifts);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float centred = values[i] - shifts[i];
        first_[across][i] += centred;
        second_[across][i] = fmaf(centred, centred, second_[across][i]);
      }
    }
  }

  const OutputParams& p_;
  uint32_t shared_;
  int warp_;
  uint32_t slabs_;  // this warp's
  int slot_ = 0;    // which of the kDepth fetched slabs is due
  float2 bias_[kAcross] = {};
  float2 addend_scales_[kAcross] = {};
  uint32_t mask_[kBlocks * kAcross][kPasses];
  float first_[kAcross][8] = {};
  float second_[kAcross][8] = {};
  Octet<T> shift_[kAcross] = {};
  bool shifted_[kAcross] = {};
  int count_ = 0;
};

}  // namespace cortado::sm90
