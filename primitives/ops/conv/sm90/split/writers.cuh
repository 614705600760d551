// From the accumulators of split_kernel.cuh to global memory. Both ways scale, bias, add, round and
// activate in the order of epilogue.cuh, and no branch in them depends on a row.
#pragma once

#include "cuda/sm90/cluster.cuh"
#include "ops/conv/sm90/branchless.cuh"
#include "ops/conv/sm90/gemm/gemm_kernel.cuh"

namespace cortado::sm90 {

// The result's pixel for each row of the tile; -1 if there is none. They follow the barriers.
CORTADO_DEVICE int& pixel_of_row(int row) {
  return shared_at<int>(shared_base() + kGemmBarrierBytes / 2 + row * sizeof(int));
}

// In a data gradient, the first channel of the filter's box that would start at `first`.
CORTADO_DEVICE int box_start(const GemmParams& p, int first) {
  return max(min(first, p.result_channels - kRowElements), 0);
}

// The result's channel for a column of the tile; -1 if it is past the last, or a repeated one.
template <bool kBackward>
CORTADO_DEVICE int channel_of_column(const GemmParams& p, const GemmJob& job, int column) {
  const int first = job.column + column / kRowElements * kRowElements;
  const int channel = (kBackward ? box_start(p, first) : first) + column % kRowElements;
  return channel >= first && channel < p.result_channels ? job.group * p.result_channels + channel
                                                         : -1;
}

template <class T>
CORTADO_DEVICE uint32_t activated(uint32_t pair, Activation activation) {
  constexpr float kInfinity = __builtin_huge_valf();
  return Words<T>::at_most(
      Words<T>::at_least(pair, activation == Activation::none ? -kInfinity : 0),
      activation == Activation::relu6 ? 6 : kInfinity);
}

// One thread's four channels of a ClusterSum.
template <class T>
class QuadWriter {
 public:
  struct Row {
    int pixel;
    uint2 addend;
  };

  // Make it before the main loop, which then hides the latency of the bias.
  CORTADO_DEVICE QuadWriter(const OutputParams& p, int channel) : p_(p), channel_(channel) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel >= 0 && p.bias != nullptr) bias_[i] = __ldg(p.bias + channel + i);
    }
  }
  CORTADO_DEVICE Row start(int row, bool inside) const {
    const int found = pixel_of_row(row);
    const int pixel = inside && channel_ >= 0 ? found : -1;
    return {pixel, load_quad_if(pixel >= 0 && p_.addend.data != nullptr,
                                p_.addend.at(pixel, channel_ * sizeof(T)))};
  }
  CORTADO_DEVICE void finish(const Row& row, float4 sums) const {
    store_quad_if(row.pixel >= 0, p_.result.at(row.pixel, channel_ * sizeof(T)),
                  {pair(sums.x, sums.y, 0, row.addend.x), pair(sums.z, sums.w, 2, row.addend.y)});
  }

 private:
  CORTADO_DEVICE uint32_t pair(float low, float high, int first, uint32_t addend) const {
    const float2 old = unpack_pair<T>(addend);
    return activated<T>(
        pack_pair<T>(fmaf(old.x, p_.addend_scale, fmaf(low, p_.alpha, bias_[first])),
                     fmaf(old.y, p_.addend_scale, fmaf(high, p_.alpha, bias_[first + 1]))),
        p_.activation);
  }

  const OutputParams& p_;
  int channel_;
  float bias_[4] = {};
};

// For a block that has the whole sum, and no addend. Each warp rounds its 16 rows first, so half as
// many bytes pass through shared memory, from `staging` on.
template <class T, bool kBackward, int kColumns>
CORTADO_DEVICE void write_alone(const GemmParams& p, const GemmJob& job, uint32_t staging, int warp,
                                Accumulators<kColumns>& sums) {
  constexpr int kOctets = kColumns / 8;
  constexpr int kPitch = kColumns * sizeof(T) + 16;  // padded against bank conflicts
  const OutputParams& out = p.output;
  const int lane = lane_index();
  if (out.bias != nullptr || out.alpha != 1) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int channel = max(channel_of_column<kBackward>(p, job, octet * 8), 0) + lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = sums.values[4 * octet + i];
        sum = fmaf(sum, out.alpha, out.bias != nullptr ? __ldg(out.bias + channel + i % 2) : 0);
      }
    }
  }
  uint32_t pairs[kColumns / 4];
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i)
    pairs[i] = pack_pair<T>(sums.values[2 * i], sums.values[2 * i + 1]);
  if (out.activation != Activation::none) {
#pragma unroll
    for (uint32_t& pair : pairs) pair = activated<T>(pair, out.activation);
  }
#pragma unroll
  for (int i = 0; i < kColumns / 4; i += 4)
    store_matrix(staging + (warp * 16 + lane % 16) * kPitch + (i / 2 + lane / 16) * 16, pairs + i);
  __syncwarp();

  constexpr int kRowsAtOnce = kWarpSize / kOctets;
  constexpr int kPasses = 16 / kRowsAtOnce;
  const int channel = channel_of_column<kBackward>(p, job, lane % kOctets * 8);
  int pixels[kPasses];
  uint4 octets[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = warp * 16 + pass * kRowsAtOnce + lane / kOctets;
    pixels[pass] = pixel_of_row(row);
    octets[pass] = shared_at<uint4>(staging + row * kPitch + lane % kOctets * 16);
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    store_if(pixels[pass] >= 0 && channel >= 0, out.result.at(pixels[pass], channel * sizeof(T)),
             octets[pass]);
  }
}

}  // namespace cortado::sm90
