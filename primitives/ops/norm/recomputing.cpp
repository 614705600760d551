// Its checks and its reference are those of its two parts.
#include "ops/norm/recomputing.hpp"

#include "runtime/build_config.hpp"
#include "plan/operation.hpp"
#include "ops/norm/engines.hpp"

namespace cortado {
namespace {

void fields(RepeatingNormBackward& p, Fields& f) {
  visit_part(p.backward, f);
  f.output("y", p.y);
  f.input("shift", p.shift);
  f.setting("activation", p.activation);
}

void validate(const RepeatingNormBackward& p) {
  Problem(p.backward).validate();
  Problem(p.forward()).validate();
}

void reference(const RepeatingNormBackward& p, Values& values) {
  run_reference(p.forward(), values);
  run_reference(p.backward, values);
}

}  // namespace

const Operation& RepeatingNormBackward::operation() {
  static const Operation op = define<RepeatingNormBackward>({
      .name = "batch_norm_bwd_fwd",
      .fields = fields,
      .validate = validate,
      .reference = reference,
#if CORTADO_WITH_CUDA
      .engines = {{"nhwc", DeviceKind::cuda, norm::nhwc_repeating}},
#endif
  });
  return op;
}

}  // namespace cortado
