// Random numbers that are pure functions of their keys. No generator state passes from one sample
// to the next, so threads and ranks agree, and resuming needs only the step.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

namespace cortado::data {

// A new key from a key and a number (SplitMix64's finaliser).
constexpr uint64_t mix(uint64_t key, uint64_t number) {
  uint64_t bits = key + (number + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

constexpr uint64_t mix(uint64_t key, std::string_view name) {
  for (const char letter : name) key = mix(key, static_cast<unsigned char>(letter));
  return key;
}

// Successive draws from one key.
class Dice {
 public:
  explicit Dice(uint64_t key) : key_(key) {}

  // Strictly between 0 and 1.
  double uniform() { return (static_cast<double>(mix(key_, draws_++) >> 12) + 0.5) * 0x1p-52; }
  double between(double low, double high) { return low + (high - low) * uniform(); }
  // A whole number from 0 to `most`.
  double up_to(double most) { return std::floor(uniform() * (most + 1)); }

 private:
  uint64_t key_;
  uint64_t draws_ = 0;
};

// The element at `index` of a random permutation of 0..count-1, in constant time and memory: a
// Feistel network permutes the next power of four, and values past the end go round again.
constexpr int64_t permuted(uint64_t key, int64_t index, int64_t count) {
  constexpr uint64_t kRounds = 8;
  int half = 2;
  while ((int64_t{1} << (2 * half)) < count) ++half;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t low = value & mask;
      value = (low << half) | (((value >> half) ^ mix(key, low * kRounds + round)) & mask);
    }
  } while (value >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(value);
}

// The record that the sample at `position` of the endless stream of epochs comes from.
constexpr int64_t record_at(int64_t position, int64_t records, bool shuffle, uint64_t key) {
  const int64_t index = position % records;
  return shuffle ? permuted(mix(key, position / records), index, records) : index;
}

}  // namespace cortado::data
