// CheckRange: its fields, checks, reference and engines.
#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/pointwise/engines.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

void check_range_fields(CheckRange& p, Fields& f) {
  f.input("values", p.values);
  f.input("step", p.step);
  f.update("status", p.status);
  f.setting("tag", p.tag);
  f.setting("low", p.low);
  f.setting("high", p.high);
  f.setting("ignore", p.ignore);
}

void validate_check_range(const CheckRange& p) {
  require(static_cast<bool>(p.values), "values is absent");
  require_scalar("step", p.step, DataType::i32);
  require_tensor("status", p.status, DataType::i32, {4});
  require(p.tag != 0 && p.tag >= INT32_MIN && p.tag <= INT32_MAX,
          "tag is {}, but must be a 32-bit number other than 0, which means no failure", p.tag);
}

void check_range_reference(const CheckRange& p, Values& values) {
  const std::vector<double>& x = values[p.values];
  const auto bad = std::ranges::find_if_not(x, [&](double value) {
    return (std::isfinite(value) && p.low <= value && value < p.high) || value == p.ignore;
  });
  if (bad == x.end() || values[p.status][0] != 0) return;
  const float value = std::isnan(*bad) ? std::numeric_limits<float>::quiet_NaN() : *bad;
  values[p.status] = {static_cast<double>(p.tag), values[p.step][0],
                      static_cast<double>(bad - x.begin()),
                      static_cast<double>(std::bit_cast<int32_t>(value))};
}

}  // namespace

const Operation& CheckRange::operation() {
  static const Operation op =
      define<CheckRange>({.name = "check_range",
                          .fields = check_range_fields,
                          .validate = validate_check_range,
                          .reference = check_range_reference,
                          .engines = {
                              {"cpu", DeviceKind::cpu, pointwise::cpu_check_range},
#if CORTADO_WITH_CUDA
                              {"general", DeviceKind::cuda, pointwise::general_check_range},
#endif
                          }});
  return op;
}

}  // namespace cortado
