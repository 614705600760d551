// The definition of formula::uniform: SplitMix64, which can jump straight to any position of its
// sequence. A change here changes every seeded run.
#pragma once

#include "runtime/numeric.hpp"

namespace cortado::pointwise {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

constexpr uint64_t scramble(uint64_t z) {
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

// The generator's state at this batch's first element.
constexpr uint64_t random_origin(const uint32_t (&key)[4], uint64_t salt, uint64_t sample_size) {
  const uint64_t seed = scramble((uint64_t{key[1]} << 32 | key[0]) + kGoldenRatio);
  const uint64_t sequence = scramble(scramble(seed + key[2] * kGoldenRatio) + salt * kGoldenRatio);
  return sequence + key[3] * sample_size * kGoldenRatio;
}

constexpr float random_at(uint64_t origin, uint64_t position) {
  const auto bits = static_cast<int32_t>(scramble(origin + position * kGoldenRatio) >> 40);
  return static_cast<float>(bits) * 0x1p-24F;
}

}  // namespace cortado::pointwise
