// The CPU engine. It takes every problem, with a candidate for each instruction set.
#include "ops/conv/cpu/passes.hpp"
#include "ops/conv/engines.hpp"

namespace cortado::conv {

Offer cpu_engine(const ConvTask& task, const Device& device) {
  const ImplicitGemm gemm(task);
  const int widest_lanes = cpu::kernels_for(cpu_isa()).lanes;
  Offer result;
  for (const CpuIsa isa : {CpuIsa::avx512, CpuIsa::avx2, CpuIsa::portable}) {
    if (isa > cpu_isa()) continue;
    const cpu::Kernels& kernels = cpu::kernels_for(isa);
    const double lanes_used = cpu::Panels(gemm, kernels).lanes_used();
    // The portable loops have no fused multiply-add on x86.
    const double share = (isa == CpuIsa::portable && isa != cpu_isa() ? 0.5 : 1.0) * lanes_used *
                         kernels.lanes / widest_lanes;
    const auto run = task.pass == ConvPass::wgrad ? cpu::run_filter_pass : cpu::run_image_pass;
    result.candidates.push_back(
        {.config = kernels.name,
         .seconds = task.shape.flops() / (device.fp32_flops * share) +
                    task.bytes() / device.bytes_per_second,
         .build = ready([task, gemm, run, &kernels](const Arguments& arguments) {
           run(gemm, ConvOperands(task, arguments), kernels);
         })});
  }
  return result;
}

}  // namespace cortado::conv
