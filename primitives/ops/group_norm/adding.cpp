#include "ops/group_norm/adding.hpp"

#include "cortado/pointwise.hpp"
#include "ops/group_norm/engines.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {

const Operation& AddingNormForward::operation() {
  static const Operation op = define<AddingNormForward>({
      .name = "group_norm_fwd_adding",
      .fields =
          [](AddingNormForward& p, Fields& f) {
            visit_part(p.norm, f);
            f.input("addend", p.addend);
            f.output("sum", p.sum);
          },
      .validate =
          [](const AddingNormForward& p) {
            Problem(p.norm).validate();
            require_tensor("addend", p.addend, p.norm.x.type, p.norm.x.sizes);
            require_tensor("sum", p.sum, p.norm.x.type, p.norm.x.sizes);
          },
      .reference =
          [](const AddingNormForward& p, Values& values) {
            run_reference(assign(p.sum, p.norm.x + p.addend), values);
            for (double& value : values[p.sum]) value = round_to(p.sum.type, value);
            GroupNormForward norm = p.norm;
            norm.x = p.sum;
            run_reference(norm, values);
          },
#if CORTADO_WITH_CUDA
      .engines = {{"rows", DeviceKind::cuda, group_norm::rows_adding_forward}},
#endif
  });
  return op;
}

const Operation& AddingNormBackward::operation() {
  static const Operation op = define<AddingNormBackward>({
      .name = "group_norm_bwd_adding",
      .fields =
          [](AddingNormBackward& p, Fields& f) {
            visit_part(p.norm, f);
            f.input("addend", p.addend);
          },
      .validate =
          [](const AddingNormBackward& p) {
            Problem(p.norm).validate();
            require_tensor("addend", p.addend, p.norm.x.type, p.norm.x.sizes);
          },
      .reference =
          [](const AddingNormBackward& p, Values& values) {
            run_reference(p.norm, values);
            run_reference(assign(p.norm.dx, p.norm.dx + p.addend), values);
          },
#if CORTADO_WITH_CUDA
      .engines = {{"rows", DeviceKind::cuda, group_norm::rows_adding_backward}},
#endif
  });
  return op;
}

}  // namespace cortado
