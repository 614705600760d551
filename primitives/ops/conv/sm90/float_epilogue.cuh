// The epilogue for FP32 results, with the interface of epilogue.cuh and, of its extras, the
// formulas that have no sums.
//
// Each warp stages its sums in shared memory, a slab of 16 rows by 32 channels at a time. Then a
// lane takes 4 channels of one pixel: scale, bias, addend, activation and a 16-byte store.
#pragma once

#include "ops/conv/sm90/epilogue.cuh"

namespace cortado::sm90 {

template <int kBlocks, int kColumns>
class FloatEpilogue {
  static constexpr int kWidth = 32;
  static constexpr int kPasses = 4;  // a warp covers 4 rows in each

 public:
  using Place = TilePlace<kBlocks>;
  static constexpr bool kNeedsFixedSchedule = false;

  CORTADO_DEVICE FloatEpilogue(const OutputParams& params, uint32_t shared, int warp)
      : p_(params), slab_(shared + warp * params.warp_bytes) {}

  CORTADO_DEVICE void start(const Place& /*first*/) {}
  CORTADO_DEVICE void fetch_mask(const Place& /*place*/) {}
  CORTADO_DEVICE void finish(int /*row*/, int /*channel*/, int /*channel_end*/) {}

  CORTADO_DEVICE void fetch_bias(int channel, int channel_end) {
    if (p_.bias == nullptr) return;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      bias_[i] = __ldg(p_.bias + min(channel + lane_index() * 4 + i, channel_end - 1));
  }

  CORTADO_DEVICE void write(Accumulators<kColumns> (&sums)[kBlocks], const Place& place,
                            const Place& /*next*/) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int column = 0; column < kColumns; column += kWidth) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kWidth / 2; i += 2) {
          const float* pair = &sums[block].values[column / 2 + i];
          shared_at<float2>(address(lane_index() / 4 + i % 4 * 4,
                                    i / 4 * 8 + lane_index() % 4 * 2)) = {pair[0], pair[1]};
        }
        __syncwarp();
        store_rows(place, block, column + lane_index() % 8 * 4);
      }
    }
  }

 private:
  // Runs of 8 channels are permuted within a row, so that neither layout meets a bank conflict.
  CORTADO_DEVICE uint32_t address(int row, int column) const {
    return slab_ + (row * kWidth + (column ^ row % 4 * 8)) * sizeof(float);
  }

  CORTADO_DEVICE void store_rows(const Place& place, int block, int column) const {
    const int channel = place.channel + column;
    float bias[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) bias[i] = __shfl_sync(kAllLanes, bias_[i], column / 4);
    using F = conv::Epilogue;
    F::Held held[4];
    conv::prepare_channels<F>(held, p_.formulas, min(channel, place.channel_end - 4));
    int pixels[kPasses];
    float4 images[kPasses][F::kImages + 1];
    float4 addends[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int pixel = __shfl_sync(kAllLanes, place.pixel[block], pass * 4 + lane_index() / 8);
      pixels[pass] = channel < place.channel_end ? pixel : -1;
      const auto load = [&](const PixelRows& from) {
        return from.data != nullptr && pixels[pass] >= 0
                   ? *reinterpret_cast<const float4*>(from.at(pixel, channel * 4))
                   : float4{};
      };
      addends[pass] = load(p_.addend);
#pragma unroll
      for (int i = 0; i != F::kImages; ++i) images[pass][i] = load(p_.images[i]);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float4 sum = shared_at<float4>(address(pass * 4 + lane_index() / 8, column % kWidth));
      const float4& addend = addends[pass];
      const auto result = [&](float value, float bias, float addend) {
        return activate(p_.activation, fmaf(addend, p_.addend_scale, fmaf(value, p_.alpha, bias)));
      };
      conv::EpilogueRun<4> run = {
          {{result(sum.x, bias[0], addend.x), result(sum.y, bias[1], addend.y),
            result(sum.z, bias[2], addend.z), result(sum.w, bias[3], addend.w)}}};
#pragma unroll
      for (int i = 0; i != F::kImages; ++i) memcpy(run.x[1 + i], &images[pass][i], sizeof(float4));
      run.evaluate(held);
#pragma unroll
      for (int i = 0; i <= F::kOutputs; ++i) {
        const PixelRows& to = i == 0 ? p_.result : p_.outputs[max(i - 1, 0)];
        uint4 words;
        memcpy(&words, run.y[i], sizeof(words));
        store_if(pixels[pass] >= 0, to.at(pixels[pass], channel * 4), words);
      }
    }
  }

  const OutputParams& p_;
  uint32_t slab_;
  float bias_[4] = {};  // lane l holds those of columns 4l to 4l + 3
};

}  // namespace cortado::sm90
