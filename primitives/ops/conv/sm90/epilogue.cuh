// From accumulators to global memory, for fprop and dgrad.
//
// Each warp works alone on its 16 rows of each 64-row block, a slab (slab.cuh) at a time, so as a
// rule __syncwarp() is enough. A slab goes through two layouts:
//
//   1. As accumulators, in FP32: scale, bias, addend. Then it is rounded, activated and staged in
//      the warp's shared memory.
//   2. As rows, a lane holding 16 bytes of one pixel: mask or formulas, sums, and stores.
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
#include "ops/conv/sm90/output.cuh"
#include "ops/conv/sm90/slab.cuh"

namespace cortado::sm90 {

// In dgrad the reduction runs over K, the filter's rows, which makes it an MN-major operand. wgmma
// takes none in TF32, so there the host transposes the filter first (filters.hpp).
template <class T, bool kBackward>
constexpr Major kFilterMajor = kBackward && sizeof(T) == 2 ? kMnMajor : kKMajor;

// Where a warp's share of a tile goes.
template <int kBlocks>
struct TilePlace {
  int pixel[kBlocks];  // lane l holds that of row l % 16; -1 if the row is outside the result
  int channel;
  int channel_end;

  // An index that is known only at run time would move the array out of the registers.
  CORTADO_DEVICE int pixel_of(int block) const {
    int found = pixel[0];
#pragma unroll
    for (int each = 1; each < kBlocks; ++each) found = each == block ? pixel[each] : found;
    return found;
  }
};

template <class T, int kBlocks, int kColumns, bool kBackward, Extras kExtras,
          bool kTransposed = false>
class Epilogue {
  static constexpr int kBytes = sizeof(T);
  static constexpr int kWidth = Slabs{kBlocks, kColumns}.width(kBytes);
  static constexpr int kSlabBytes = Slabs{kBlocks, kColumns}.bytes(kBytes);
  static constexpr int kDepth = Slabs{kBlocks, kColumns}.depth(kBytes);
  using Layout = Slab<T, kWidth, kTransposed>;
  static constexpr int kAcross = kColumns / kWidth;  // slabs side by side
  static constexpr int kRun = Piece<T>::kChannels;
  static constexpr int kLanes = Layout::kLanes;
  static constexpr int kPasses = kLanes / 2;  // a warp covers 32 / kLanes rows in each
  // Masks and values by channel are held for a span of channels: one slab, or two of floats.
  static constexpr int kSpan = kLanes * 8;
  static constexpr int kSpans = kColumns / kSpan;
  static constexpr int kParts = kSpan / kWidth;
  static constexpr int kValues = (kTransposed ? kSpan : kWidth) / 2;  // that a lane stages at once
  static constexpr int kWords = kValues / 8 * Layout::kBlockWords;
  using F = conv::Epilogue;
  static constexpr bool kAdds =
      kExtras == Extras::operands || kExtras == Extras::formulas_and_addend;
  static constexpr bool kFormulas =
      kExtras == Extras::formulas || kExtras == Extras::formulas_and_addend;
  // Rounding the whole tile at once leaves half of the accumulators' registers to the formulas.
  static constexpr bool kRoundsFirst = kFormulas && !kAdds && kBytes == 2;
  static constexpr bool kFetches = kAdds || kFormulas;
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
    for (int i = 0; i < kBlocks * kSpans * kPasses; ++i) mask_[i / kPasses][i % kPasses] = 0xff;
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
      const uint32_t channel = place.channel + lane_index() % kLanes * 8;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const char* row =
              p_.mask.at(max(spot(place, block * kAcross, pass).pixel, 0), channel / 8);
#pragma unroll
          for (int span = 0; span < kSpans; ++span) {
            uint32_t& byte = mask_[block * kSpans + span][pass];
            byte =
                load_byte_if(channel + span * kSpan < place.channel_end, row + span * kLanes, byte);
          }
        }
      }
    }
  }

  // Call before a tile's first product. That ignores the old sums, but ptxas does not know it, and
  // would keep their registers for them through the epilogue.
  template <class Sums>
  CORTADO_DEVICE static void forget(Sums& sums) {
    if constexpr (kRoundsFirst) memset(&sums, 0, sizeof(sums));
  }

  // `sums` is an Accumulators<kColumns> for each block, or one transposed Accumulators for all.
  template <class Sums>
  CORTADO_DEVICE void write(Sums& sums, const Place& place, const Place& next) {
    constexpr int kCount = kBlocks * kAcross;
    const auto values_of = [&](int slab) {
      if constexpr (kTransposed) {
        return &sums.values[slab / kParts * kValues];
      } else {
        return &sums[slab / kAcross].values[slab % kAcross * kValues];
      }
    };
    uint32_t words[kCount][kWords];
#pragma unroll
    for (int slab = 0; kRoundsFirst && slab < kCount; ++slab)
      round(values_of(slab), slab, words[slab]);
    F::Held held[kRun];
    if constexpr (kRoundsFirst && kAcross == 1) prepare(held, place, 0);
    // A copy of the formulas for each slab would overflow the instruction cache.
#pragma unroll(kFormulas ? 1 : kCount)
    for (int slab = 0; slab < kCount; ++slab) {
      if constexpr (kFetches) wait_for_copies<kDepth - 1>();
      sync_stagers();
      // Accumulators are registers, and so each slab's need code of their own.
#pragma unroll
      for (int each = 0; each < kCount; ++each) {
        // Each transposed slab of floats has the channels of only two warps.
        if (each != slab || (kTransposed && kParts > 1 && warp_ % 4 / 2 != each % kParts)) continue;
        if constexpr (!kRoundsFirst) round(values_of(each), each, words[each]);
        stage(words[each]);
      }
      // Registers are too few to hold every slab's channels, so they are prepared again for each.
      if constexpr (kFormulas && !(kRoundsFirst && kAcross == 1)) prepare(held, place, slab);
      sync_stagers();
      store_rows(place, slab, held);
      // A lane refills only the bytes that it has just read itself, so no barrier is needed.
      Place ahead = next;
      if (slab + kDepth < kCount) ahead = place;
      fetch_operands(ahead, (slab + kDepth) % kCount, slot_);
      if constexpr (kFetches) slot_ = slot_ + 1 == kDepth ? 0 : slot_ + 1;
    }
  }

  // The block's first `warps` all call this at the end. It leaves one row of partial sums for the
  // block.
  CORTADO_DEVICE void finish(int warps, int row, int channel, int channel_end) {
    if constexpr (kFetches) wait_for_copies<0>();
    if constexpr (kSums) {
      if (p_.partial_sums == nullptr) return;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kAcross * kRun; ++i) {
        float shifts[kRun];
        shift_[i / kRun].unpack(shifts);
        const double shift = shifts[i % kRun];
        const double first = first_[i / kRun][i % kRun];
        double2 sum{first + count_ * shift,
                    second_[i / kRun][i % kRun] + shift * (2 * first + count_ * shift)};
#pragma unroll
        for (int distance = kLanes; distance < kWarpSize; distance *= 2) {
          sum.x += __shfl_xor_sync(kAllLanes, sum.x, distance);
          sum.y += __shfl_xor_sync(kAllLanes, sum.y, distance);
        }
        const int column = i / kRun * kWidth + lane_index() * kRun + i % kRun;
        if (lane_index() < kLanes) shared_at<double2>(slabs_ + column * sizeof(double2)) = sum;
      }
      static_assert(kColumns * sizeof(double2) <= kSlabBytes);
      sync_first_threads(warps * kWarpSize);
      const int column = threadIdx.x;
      if (column >= kColumns || channel + column >= channel_end) return;
      double2 total{};
      for (int warp = 0; warp < warps; ++warp) {
        const double2 part =
            shared_at<double2>(shared_ + warp * p_.warp_bytes + column * sizeof(double2));
        total = {total.x + part.x, total.y + part.y};
      }
      p_.partial_sums[row * p_.channels + channel + column] = total;
    }
  }

 private:
  // Where the Piece lies that a lane handles in the row layout.
  struct Spot {
    int pixel;
    int channel;
    bool inside;
    uint32_t offset;  // within a slab
  };

  CORTADO_DEVICE static Spot spot(const Place& place, int slab, int pass) {
    const int row = pass * (kWarpSize / kLanes) + lane_index() / kLanes;
    const int piece = lane_index() % kLanes;
    const int pixel = __shfl_sync(kAllLanes, place.pixel_of(slab / kAcross), row);
    const int channel = place.channel + slab % kAcross * kWidth + piece * kRun;
    return {pixel, channel, pixel >= 0 && channel < place.channel_end, Layout::offset(row, piece)};
  }

  CORTADO_DEVICE bool adds() const { return kAdds && p_.addend.data != nullptr; }
  CORTADO_DEVICE bool scales_addend() const {
    return kAdds && !kBackward && p_.addend_scales != nullptr;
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
          copy_async(to + at.offset, from.at(at.pixel, at.channel * kBytes), at.inside);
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

  // A warp holds a value for each channel of its tile, two in each lane for each span.
  CORTADO_DEVICE void fetch_channels(float2 (&held)[kSpans], const float* from, int channel,
                                     int end) const {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const int first = channel + (kTransposed ? warp_ % 4 * 16 + lane_index() / 4
                                               : span * kSpan + lane_index() * 2);
      const int second = first + (kTransposed ? 8 : 1);
      held[span] = {__ldg(from + min(first, end - 1)), __ldg(from + min(second, end - 1))};
    }
  }
  // Those for a lane's accumulators i to i + 3 of a slab.
  CORTADO_DEVICE static float4 spread(const float2 (&all)[kSpans], int slab, int i) {
    const float2 held = all[slab / kParts % kSpans];
    if constexpr (kTransposed) return {held.x, held.x, held.y, held.y};
    const int holder = slab % kParts * kWidth / 2 + i + lane_index() % 4;
    const float even = __shfl_sync(kAllLanes, held.x, holder);
    const float odd = __shfl_sync(kAllLanes, held.y, holder);
    return {even, odd, even, odd};
  }
  // The bits for a lane's piece, and any above them.
  CORTADO_DEVICE uint32_t mask_bits(int slab, int pass) const {
    const uint32_t byte = mask_[slab / kParts][pass];
    if constexpr (kParts == 1) return byte;
    const int piece = slab % kParts * kLanes + lane_index() % kLanes;
    return __shfl_sync(kAllLanes, byte, piece / 2, kLanes) >> piece % 2 * kRun;
  }

  // Where a lane's accumulators 8 * block to 8 * block + 7 are staged.
  CORTADO_DEVICE uint32_t block_address(int block) const {
    if constexpr (kTransposed)
      return Layout::block_address(staging(slot_) + (block - warp_ % 4) * p_.warp_bytes,
                                   warp_ % (4 / kParts));
    return Layout::block_address(staging(slot_), block);
  }

  CORTADO_DEVICE void round(float* values, int slab, uint32_t (&words)[kWords]) {
    if (p_.bias != nullptr || p_.alpha != 1) {
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        const float4 bias = spread(bias_, slab, i);
        const float each[] = {bias.x, bias.y, bias.z, bias.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) values[i + j] = fmaf(values[i + j], p_.alpha, each[j]);
      }
    }
    const auto add = [&](auto scales_at) {
#pragma unroll
      for (int block = 0; block < kValues / 8; ++block) {
        float2 addend[4];
        Layout::load_block(addend, block_address(block));
#pragma unroll
        for (int j = 0; j < 4; j += 2) {
          const float4 scales = scales_at(8 * block + 2 * j);
          float* sum = values + 8 * block + 2 * j;
          sum[0] = fmaf(addend[j].x, scales.x, sum[0]);
          sum[1] = fmaf(addend[j].y, scales.y, sum[1]);
          sum[2] = fmaf(addend[j + 1].x, scales.z, sum[2]);
          sum[3] = fmaf(addend[j + 1].y, scales.w, sum[3]);
        }
      }
    };
    if (scales_addend()) {
      add([&](int i) { return spread(addend_scales_, slab, i); });
    } else if (const float scale = p_.addend_scale; adds()) {
      add([&](int) { return float4{scale, scale, scale, scale}; });
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = Layout::word(values, i);
    if (!kBackward && p_.activation != Activation::none) {
#pragma unroll
      for (uint32_t& word : words) word = Words<T>::at_least(word, 0);
      if (p_.activation == Activation::relu6) {
#pragma unroll
        for (uint32_t& word : words) word = Words<T>::at_most(word, 6);
      }
    }
  }

  CORTADO_DEVICE void stage(const uint32_t (&words)[kWords]) {
#pragma unroll
    for (int block = 0; block < kValues / 8; ++block)
      Layout::store_block(block_address(block), words + block * Layout::kBlockWords);
  }

  CORTADO_DEVICE void store_rows(const Place& place, int slab, const F::Held (&held)[kRun]) {
    Spot spots[kPasses];
    Piece<T> pieces[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      spots[pass] = spot(place, slab, pass);
      pieces[pass].words = shared_at<uint4>(staging(slot_) + spots[pass].offset);
    }
    if constexpr (kFormulas) return store_formulas(held, pieces, spots, slab % kAcross);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Spot& at = spots[pass];
      if constexpr (kMasks) {
        const uint32_t bits = mask_bits(slab, pass);
        pieces[pass].keep(at.inside ? bits : 0);
      }
      store_if(at.inside, p_.result.at(at.pixel, at.channel * kBytes), pieces[pass].words);
    }
    if (kMasks && p_.partial_sums != nullptr) add_gradient_sums(pieces, spots, slab % kAcross);
    if constexpr (kExtras == Extras::moments) add_moments(pieces, spots, slab % kAcross);
    if (!writes_mask()) return;
    const auto store_mask = [&](auto passes) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const Spot& at = spots[pass];
        store_byte_if(at.inside && lane_index() % kParts == 0,
                      p_.mask.at(at.pixel, static_cast<uint32_t>(at.channel) / 8),
                      pieces[pass].mask(passes));
      }
    };
    using W = Words<T>;
    const uint32_t floor = W::splat(p_.activation == Activation::none ? NAN : 0);
    if (p_.activation == Activation::relu6) {
      store_mask([](uint32_t word) { return W::above(word, 0) & W::above(W::splat(6), word); });
    } else {
      store_mask([&](uint32_t word) { return W::above(word, floor); });
    }
  }

  CORTADO_DEVICE void prepare(F::Held (&held)[kRun], const Place& place, int slab) const {
    const int channel = place.channel + slab % kAcross * kWidth + lane_index() % kLanes * kRun;
    conv::prepare_channels<F>(held, p_.formulas, min(channel, place.channel_end - kRun));
  }

  CORTADO_DEVICE void store_formulas(const F::Held (&held)[kRun], const Piece<T> (&pieces)[kPasses],
                                     const Spot (&spots)[kPasses], int across) {
    float sums[2][kRun] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Spot& at = spots[pass];
      conv::EpilogueRun<kRun> run;
      pieces[pass].unpack(run.x[0]);
#pragma unroll
      for (int i = 0; i != F::kImages; ++i)
        Piece<T>{shared_at<uint4>(image_slab(i, slot_) + at.offset)}.unpack(run.x[1 + i]);
      run.evaluate(held);
#pragma unroll
      for (int i = 0; i <= F::kOutputs; ++i) {
        const Piece<T> y = i == 0 && F::kKeepsResult ? pieces[pass] : Piece<T>::pack(run.y[i]);
        const PixelRows& to = i == 0 ? p_.result : p_.outputs[max(i - 1, 0)];
        store_if(at.inside, to.at(at.pixel, at.channel * kBytes), y.words);
      }
#pragma unroll
      for (int i = 0; i != F::kSums * kRun; ++i) {
        if (at.inside) sums[i / kRun][i % kRun] += run.y[run.kFirstSum + i / kRun][i % kRun];
      }
    }
#pragma unroll
    for (int each = 0; each < kAcross; ++each) {
#pragma unroll
      for (int i = 0; i != F::kSums * kRun; ++i) {
        if (each == across)
          (i < kRun ? first_ : second_)[each][i % kRun] += sums[i / kRun][i % kRun];
      }
    }
  }

  // The sums of g and g * x. Outside the result both are zero already.
  CORTADO_DEVICE void add_gradient_sums(const Piece<T> (&pieces)[kPasses],
                                        const Spot (&spots)[kPasses], int across) {
    const auto add = [&](bool with_x) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        float g[kRun];
        pieces[pass].unpack(g);
#pragma unroll
        for (int i = 0; i < kRun; ++i) first_[across][i] += g[i];
        if (!with_x) continue;
        float x[kRun];
        Piece<T>{shared_at<uint4>(image_slab(0, slot_) + spots[pass].offset)}.unpack(x);
#pragma unroll
        for (int i = 0; i < kRun; ++i) second_[across][i] = fmaf(g[i], x[i], second_[across][i]);
      }
    };
    reads_x() ? add(true) : add(false);
  }

  // The sums of y - shift and its square. The shift is the lane's first value, so a large mean
  // costs no precision. A row outside the result counts as the shift itself, and so adds nothing.
  CORTADO_DEVICE void add_moments(const Piece<T> (&pieces)[kPasses], const Spot (&spots)[kPasses],
                                  int across) {
    Piece<T>& shift = shift_[across];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool inside = spots[pass].pixel >= 0;
      // A transposed tile's slab is two rows of pixels, and the upper may lie between two images.
      if (pass == 0 || (kTransposed && pass == 2))
        shift.words = select(inside && !shifted_[across], pieces[pass].words, shift.words);
      shifted_[across] |= inside;
      count_ += across == 0 && inside ? 1 : 0;
      float values[kRun];
      float shifts[kRun];
      Piece<T>{select(inside, pieces[pass].words, shift.words)}.unpack(values);
      shift.unpack(shifts);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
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
  float2 bias_[kSpans] = {};
  float2 addend_scales_[kSpans] = {};
  uint32_t mask_[kBlocks * kSpans][kPasses];
  float first_[kAcross][kRun] = {};
  float second_[kAcross][kRun] = {};
  Piece<T> shift_[kAcross] = {};
  bool shifted_[kAcross] = {};
  int count_ = 0;
};

}  // namespace cortado::sm90
