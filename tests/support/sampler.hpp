// Seeded random problems, and the two checks that every operation's tests make besides matching the
// reference: literal results, and the reference's own gradients.
#pragma once

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "support/devices.hpp"

namespace cortado::test {

class Sampler {
 public:
  explicit Sampler(uint64_t seed) : random_(seed) {}

  int64_t between(int64_t low, int64_t high) { return low + random_() % (high - low + 1); }
  bool one_in(int chances) { return between(1, chances) == 1; }
  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[random_() % options.size()];
  }
  DataType floating() { return pick({DataType::f32, DataType::f16, DataType::bf16}); }
  Activation activation() { return pick({Activation::none, Activation::relu, Activation::relu6}); }
  Dims sizes(int64_t rank, int64_t largest);

  // Any order of axes, perhaps with gaps, perhaps unaligned.
  Tensor any_layout(DataType type, const Dims& sizes);
  // Aligned channels last, perhaps as a slice of more channels: what the fast engines take.
  Tensor fast_layout(DataType type, const Dims& sizes);
  Tensor layout(bool fast, DataType type, const Dims& sizes) {
    return fast ? fast_layout(type, sizes) : any_layout(type, sizes);
  }
  // The tensor half of the time, else an absent one.
  Tensor maybe(const Tensor& tensor) { return one_in(2) ? tensor : Tensor{}; }

 private:
  std::mt19937_64 random_;
};

// Expects the reference, and then every engine exactly, to give these values for one output.
void expect_values(const verify::Case& test_case, const Device& device, const std::string& output,
                   const std::vector<double>& values);

// Runs the references of `forward` and then `backward` on random inputs, and expects dx to be the
// gradient of sum(y * dy) by central differences. `given` holds inputs that must not be random.
struct GradientCheck {
  std::vector<Problem> forward;
  std::vector<Problem> backward;
  Tensor x, y, dy, dx;
  std::vector<std::pair<Tensor, std::vector<double>>> given;
};
void expect_numeric_gradient(const GradientCheck& check);

}  // namespace cortado::test
