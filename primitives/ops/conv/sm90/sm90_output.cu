#include "ops/conv/sm90/output.cuh"
#include "plan/fitted.hpp"

namespace cortado::sm90 {
namespace {

bool adds(const Task& task) { return task.addend || task.beta != 0; }
int images(const Task& task) { return task.norm_x ? 1 : static_cast<int>(task.code.images.size()); }

}  // namespace

Extras extras_of(const Task& task) {
  if (task.formulas.has_epilogue())
    return adds(task) ? Extras::formulas_and_addend : Extras::formulas;
  if (task.pass == ConvPass::fprop && task.mean) return Extras::moments;
  const bool masked_or_summed = task.pass == ConvPass::dgrad && (task.mask || task.dshift);
  return adds(task) || masked_or_summed ? Extras::operands : Extras::none;
}

uint32_t epilogue_warp_bytes(const Task& task, Slabs slabs) {
  const int size = size_of(task.x.type);
  // The result is staged in the slab that held its addend.
  return slabs.bytes(size) *
         ((adds(task) ? slabs.depth(size) : 1) + images(task) * slabs.depth(size));
}

double epilogue_cycles(const Task& task, Slabs slabs) {
  const int size = size_of(task.x.type);
  // A lane has 64 bytes of a slab.
  const double formulas =
      64 / size * (task.code.epilogue.instructions + 3.0 * task.code.outputs.size());
  const double per_slab = fitted("output.slab_cycles", 590) +
                          (adds(task) ? fitted("output.addend_cycles", 900) : 0) +
                          images(task) * fitted("output.image_cycles", 900) +
                          formulas * fitted("output.formula_cycles", 1.2);
  return fitted("output.start_cycles", 1460) +
         slabs.count(size) * per_slab * slabs.bytes(size) / 2048;
}

OutputParams output_params(const Task& task, Slabs slabs, const Arguments& arguments) {
  return {conv::output_params(task, arguments), epilogue_warp_bytes(task, slabs)};
}

std::function<KernelText()> text_with_formulas(const Task& task, const char* header,
                                               const char* kernel, size_t parameter_bytes,
                                               const std::string& sizes) {
  if (!task.formulas.has_epilogue()) return {};
  return [=] {
    return task.code.kernel(
        header,
        conv::instance(std::string("cortado::sm90::") + kernel, task.x.type,
                       sizes + (task.pass == ConvPass::dgrad ? "true" : "false"),
                       adds(task) ? "cortado::sm90::Extras::formulas_and_addend"
                                  : "cortado::sm90::Extras::formulas"),
        parameter_bytes);
  };
}

}  // namespace cortado::sm90
