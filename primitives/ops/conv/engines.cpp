#include "ops/conv/engines.hpp"

#include "ops/conv/sm90/task.hpp"
#include "runtime/build_config.hpp"

namespace cortado::conv {
namespace {

#if CORTADO_WITH_HOPPER
using MakeOffer = Offer (*)(const FusedTask&, const Device&);

// Each Hopper engine has one kernel for fprop and dgrad, and another for wgrad.
Engine<FusedTask> hopper(const char* name, MakeOffer image, MakeOffer filter) {
  return {name, DeviceKind::cuda, [=](const FusedTask& task, const Device& device) {
            return (task.pass == ConvPass::wgrad ? filter : image)(task, device);
          }};
}
#endif

}  // namespace

const std::vector<Engine<FusedTask>>& task_engines() {
  static const std::vector<Engine<FusedTask>> all = {
#if CORTADO_WITH_HOPPER
      serving_matmul(hopper("sm90", sm90::implicit_gemm, sm90::implicit_gemm_wgrad)),
      hopper("sm90_halo", sm90::halo, sm90::halo_wgrad),
      hopper("sm90_patch", sm90::patch, sm90::patch_wgrad),
#endif
#if CORTADO_WITH_CUDA
      serving_matmul<FusedTask>({"sm80", DeviceKind::cuda, sm80_engine}),
      {"patches", DeviceKind::cuda, patches_engine},
      {"direct", DeviceKind::cuda, direct_engine},
      {"general", DeviceKind::cuda, general_engine},
      {"im2col", DeviceKind::cuda, im2col_engine, true},
#endif
      {"cpu", DeviceKind::cpu, cpu_engine},
      {"im2col", DeviceKind::cpu, im2col_engine, true},
  };
  return all;
}

std::string obstacle_to_target_writer(const FusedTask& task) {
  if (task.has_ready_forms() || task.takes_sums()) return "it takes no masks and no sums";
  if (task.formulas.has_prologue()) return "it takes no prologue";
  const Tensor& target = task.target();
  for (const std::vector<Tensor>* list : {&task.code.images, &task.code.outputs}) {
    for (const Tensor& image : *list) {
      bool alike = image.alignment() >= std::min(target.alignment(), 16);
      for (int axis = 0; axis < target.rank(); ++axis)
        alike = alike && (target.sizes[axis] == 1 || image.strides[axis] == target.strides[axis]);
      if (!alike) return "an epilogue's images must be laid out as the result is";
    }
  }
  return "";
}

}  // namespace cortado::conv
