// Which probabilities survive dropout. A change here changes every seeded run.
//
// Hashing each position would cost several times the rest of a score's arithmetic. So each block of
// 16 queries by 16 keys takes one draw of formula::uniform's generator, and that seeds a
// multiplicative generator, which runs through the block a query after another. Any place in the
// block is then one multiplication from the seed, whichever way a kernel walks through the scores.
// The multiplier is odd, so every place's number is exactly uniform over 32 bits.
#pragma once

#include <cmath>

#include "formula/random.hpp"

namespace cortado::attention {

struct Dropout {
  static constexpr int kBlock = 16;
  static constexpr uint32_t kMultiplier = 0x93d765dd;

  uint64_t origin;
  int heads, query_blocks, key_blocks;
  uint32_t threshold;  // numbers below it are dropped

  static uint32_t threshold_of(float rate) {
    return static_cast<uint32_t>(std::ceil(rate * 0x1p32));
  }

  // What a seed is multiplied by to move this many queries and keys on, within its block.
  CORTADO_HOST_DEVICE static constexpr uint32_t jump(int queries, int keys) {
    uint32_t product = 1, square = kMultiplier;
    for (int bit = 1; bit < kBlock * kBlock; bit *= 2, square *= square) {
      if (((queries * kBlock + keys) & bit) != 0) product *= square;
    }
    return product;
  }

  // Of the block that holds this score.
  CORTADO_HOST_DEVICE uint32_t seed(int sample, int head, int query, int key) const {
    const uint64_t band = (uint64_t{1} * sample * heads + head) * query_blocks + query / kBlock;
    const uint64_t block = band * key_blocks + key / kBlock;
    return pointwise::scramble(origin + block * pointwise::kGoldenRatio) >> 32;
  }

  CORTADO_HOST_DEVICE uint32_t number(int sample, int head, int query, int key) const {
    return seed(sample, head, query, key) * jump(query % kBlock, key % kBlock);
  }
  CORTADO_HOST_DEVICE bool keeps(uint32_t number) const { return number >= threshold; }
};

}  // namespace cortado::attention
