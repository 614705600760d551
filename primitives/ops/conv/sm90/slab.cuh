// A slab is 16 rows of a tile in shared memory, by up to 128 bytes of channels. The epilogue
// (epilogue.cuh) writes it as accumulators and reads it as rows. What depends there on the size of
// an element is here.
#pragma once

#include "cuda/sm90/shared.cuh"
#include "ops/conv/sm90/branchless.cuh"

namespace cortado::sm90 {

// The 16 bytes of one pixel's channels that a lane holds in the row layout.
template <class T>
struct Piece {
  static constexpr int kChannels = 16 / sizeof(T);
  uint4 words;

  CORTADO_DEVICE static Piece pack(const float (&values)[kChannels]) {
    Piece piece;
    if constexpr (sizeof(T) == 2) {
      piece.words = Octet<T>::pack(values).words[0];
    } else {
      memcpy(&piece.words, values, sizeof(values));
    }
    return piece;
  }
  CORTADO_DEVICE void unpack(float (&values)[kChannels]) const {
    if constexpr (sizeof(T) == 2) {
      Octet<T>{{words}}.unpack(values);
    } else {
      memcpy(values, &words, sizeof(words));
    }
  }

  // The low byte is the mask of the octet that starts with this piece: a bit for each channel in
  // which passes(word) is set. The whole warp must call this.
  template <class F>
  CORTADO_DEVICE uint32_t mask(F passes) const {
    const uint32_t each[] = {words.x, words.y, words.z, words.w};
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) bits |= Words<T>::mask_bits(i, passes(each[i]));
    return bits | (sizeof(T) == 2 ? bits >> 16 : __shfl_down_sync(kAllLanes, bits, 1) << 4);
  }

  // Zeroes the channels whose bit is clear.
  CORTADO_DEVICE void keep(uint32_t bits) {
    if constexpr (sizeof(T) == 2) {
      keep_four_halves(bits & 15, words.x, words.y);
      keep_four_halves(bits >> 4, words.z, words.w);
    } else {
      words = {bits & 1 ? words.x : 0, bits & 2 ? words.y : 0, bits & 4 ? words.z : 0,
               bits & 8 ? words.w : 0};
    }
  }
};

// A transposed slab is staged from accumulators that have channels for rows.
template <class T, int kWidth, bool kTransposed>
struct Slab {
  static constexpr int kLanes = kWidth / Piece<T>::kChannels;  // that share a row
  static constexpr int kBlockWords = 2 * sizeof(T);
  static_assert(sizeof(T) == 2 || kLanes == 8);

  // The pieces of a row are permuted, so that neither layout meets a bank conflict.
  CORTADO_DEVICE static uint32_t offset(uint32_t row, uint32_t piece) {
    const uint32_t turn = sizeof(T) == 2 ? row * kLanes / 8 : kTransposed ? row / 2 * 2 : row * 2;
    return row * kPitch + (piece ^ turn % kLanes) * 16;
  }

  // The rest moves a block of 16 x 16 elements, of which a lane has 8 accumulators. This is the
  // address that the lane needs for the block-th one across.
  CORTADO_DEVICE static uint32_t block_address(uint32_t slab, int block) {
    const uint32_t lane = lane_index();
    if constexpr (sizeof(T) == 4 && kTransposed) {
      return slab + offset(lane % 4 * 2, block * 4 + lane / 16) + lane / 4 % 4 * 4;
    } else if constexpr (sizeof(T) == 4) {
      return slab + offset(lane / 4, block * 4 + lane % 4 / 2) + lane % 2 * 8;
    } else if constexpr (kTransposed) {
      return slab + offset(lane / 16 * 8 + lane % 8, block * 2 + lane / 8 % 2);
    } else {
      return slab + offset(lane % 16, block * 2 + lane / 16);
    }
  }

  CORTADO_DEVICE static void load_block(float2 (&pairs)[4], uint32_t address) {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t at = float_pair(address, i);
        pairs[i] = kTransposed ? float2{shared_at<float>(at), shared_at<float>(at + kPitch)}
                               : shared_at<float2>(at);
      }
    } else {
      uint32_t words[4];
      kTransposed ? load_transposed(words, address) : load_matrix(words, address);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = unpack_pair<T>(words[i]);
    }
  }

  // Word i of these accumulators, as it is stored.
  CORTADO_DEVICE static uint32_t word(const float* values, int i) {
    if constexpr (sizeof(T) == 4) {
      // After a plain cast the compiler holds the accumulators as integers, and copies them around
      // every product.
      uint32_t bits;
      asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(values[i]));
      return bits;
    } else {
      return pack_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }

  CORTADO_DEVICE static void store_block(uint32_t address, const uint32_t* words) {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t at = float_pair(address, i);
        if constexpr (kTransposed) {
          shared_at<uint32_t>(at) = words[2 * i];
          shared_at<uint32_t>(at + kPitch) = words[2 * i + 1];
        } else {
          shared_at<uint2>(at) = {words[2 * i], words[2 * i + 1]};
        }
      }
    } else {
      kTransposed ? store_transposed(address, words) : store_matrix(address, words);
    }
  }

 private:
  static constexpr int kPitch = kLanes * 16;

  // Odd pairs are 8 rows of accumulators down, and the last two are 8 columns across.
  CORTADO_DEVICE static uint32_t float_pair(uint32_t first, int i) {
    return (first ^ (kTransposed ? i % 2 : i / 2) * 32) +
           (kTransposed ? i / 2 : i % 2) * 8 * kPitch;
  }
};

}  // namespace cortado::sm90
