// Its checks and its reference are those of its two parts.
#include "ops/norm/recomputing.hpp"

#include "ops/norm/engines.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

void fields(RecomputingNormBackward& p, Fields& f) {
  visit_part(p.backward, f);
  f.output("y", p.y);
  f.input("shift", p.shift);
  f.setting("activation", p.activation);
}

void validate(const RecomputingNormBackward& p) {
  Problem(p.backward).validate();
  Problem(p.forward()).validate();
}

void reference(const RecomputingNormBackward& p, Values& values) {
  run_reference(p.forward(), values);
  run_reference(p.backward, values);
}

}  // namespace

const Operation& RecomputingNormBackward::operation() {
  static const Operation op = define<RecomputingNormBackward>({
      .name = "batch_norm_bwd_fwd",
      .fields = fields,
      .validate = validate,
      .reference = reference,
#if CORTADO_WITH_CUDA
      .engines = {{"nhwc", DeviceKind::cuda, norm::nhwc_recomputing}},
#endif
  });
  return op;
}

}  // namespace cortado
