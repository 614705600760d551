// The engines of formulas and of the range check. Each takes every valid problem.
#pragma once

#include <cfloat>

#include "cortado/pointwise.hpp"
#include "plan/engine.hpp"
#include "runtime/numeric.hpp"

namespace cortado::pointwise {

Offer cpu_pointwise(const Pointwise& p, const Device& device);
Offer cpu_reduce(const Reduce& p, const Device& device);
Offer cpu_region(const Region& p, const Device& device);
Offer cpu_check_range(const CheckRange& p, const Device& device);

Offer generated_pointwise(const Pointwise& p, const Device& device);
Offer generated_reduce(const Reduce& p, const Device& device);
Offer generated_region(const Region& p, const Device& device);
Offer general_check_range(const CheckRange& p, const Device& device);

// CheckRange's settings, as plain data.
struct RangeRule {
  float low;
  float high;
  float ignore;  // NaN for none
  int32_t tag;

  explicit RangeRule(const CheckRange& p)
      : low(p.low < -FLT_MAX ? -FLT_MAX : p.low),
        high(p.high),
        ignore(p.ignore ? static_cast<float>(*p.ignore) : std::numeric_limits<float>::quiet_NaN()),
        tag(static_cast<int32_t>(p.tag)) {}

  CORTADO_HOST_DEVICE bool passes(float value) const {
    return (value >= low && value < high) || value == ignore;
  }

  CORTADO_HOST_DEVICE void report(int32_t* status, int64_t stride, int32_t step, int64_t index,
                                  float value) const {
    if (status[0] != 0) return;
    int32_t bits = 0x7fc00000;  // one NaN for every type and device
    if (value == value) memcpy(&bits, &value, sizeof(bits));
    status[0] = tag;
    status[stride] = step;
    status[2 * stride] = index < INT32_MAX ? static_cast<int32_t>(index) : INT32_MAX;
    status[3 * stride] = bits;
  }
};

// CheckRange reads its values as Lines along the last axis, which a rank-0 tensor lacks.
inline Tensor with_an_axis(const Tensor& tensor) {
  return tensor.rank() == 0 ? tensor.along(0, 1) : tensor;
}

}  // namespace cortado::pointwise
