// Checks at sizes that the reference cannot reach. The operands are filled on the device, and the
// host can work out any element of them without reading it back.
#pragma once

#include <string>
#include <vector>

#include "cortado/plan.hpp"

namespace cortado::verify {

// Random values for an operand lie from minus this to this. It is 1, but less for the weights of
// recurrent layers, which would otherwise magnify every rounding from step to step.
double spread_of(const Problem& problem, const Operand& operand);

// A problem's operands, each in a buffer of its own. Floating ones repeat a long random pattern
// within their spread, and integer ones are 0.
class Workload {
 public:
  // Timing goes round several copies, so that it does not measure the cache.
  Workload(const Problem& problem, Stream& stream, int copies = 1);

  int copies() const { return static_cast<int>(bindings_.size()); }
  const Bindings& bindings(int copy = 0) const { return bindings_[copy]; }

  // In the first copy, fills the outputs with NaN, or with their first values if they are read.
  void reset_outputs();

  // An operand's first values. The element `offset` from its start is pattern[offset % its size].
  const std::vector<float>& pattern(const Tensor& tensor) const;
  // Reads elements of the first copy back.
  std::vector<float> read(const Tensor& tensor, const std::vector<int64_t>& offsets) const;

 private:
  struct Memory {
    Operand operand;
    const std::vector<float>* pattern;
    Buffer buffer;
  };

  void fill(const Memory& memory, void* to) const;

  Stream& stream_;
  std::vector<Memory> memory_;
  std::vector<Bindings> bindings_;
};

// Some elements of a convolution's result, the first and the last among them, worked out in double
// precision from the definition.
class ConvSamples {
 public:
  static bool accepts(const Problem& problem);
  // Takes fewer than `count` where the sums are very long.
  ConvSamples(const Problem& problem, const Workload& workload, int count);

  // After a run on the workload's first copy: the first wrong value, or "".
  std::string check(const Workload& workload) const;

 private:
  Tensor result_;
  std::vector<int64_t> offsets_;
  std::vector<double> values_;
  std::vector<double> bounds_;
};

}  // namespace cortado::verify
