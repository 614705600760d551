// The CPU engine at AVX-512's width and panel size, compiled so that any processor can run it.
#include "ops/conv/cpu/passes.hpp"
#include "ops/conv/cpu/vector_loops.hpp"
#include "primitives/conv/random_problems.hpp"
#include "support/devices.hpp"
#include "verify/workload.hpp"

namespace cortado::test {
namespace {

TEST(ConvCpu, WorksWithSixteenLanes) {
  constexpr auto kKernels = conv::cpu::make_kernels<conv::cpu::Portable<16, 4>>("sixteen");
  Stream stream(Device::cpu());
  for (uint64_t seed = 1; seed <= 60; ++seed) {
    const Problem problem = Problem::parse(random_conv_case(seed, 3e5).problem.to_string());
    const ConvTask task = ConvTask::of(problem).value();
    verify::Workload workload(problem, stream);
    workload.reset_outputs();
    const auto run =
        task.pass == ConvPass::wgrad ? conv::cpu::run_filter_pass : conv::cpu::run_image_pass;
    run(conv::ImplicitGemm(task), conv::ConvOperands(task, {workload.bindings(), nullptr, stream}),
        kKernels);
    EXPECT_EQ(verify::ConvSamples(problem, workload, 500).check(workload), "")
        << problem.to_string();
  }
}

}  // namespace
}  // namespace cortado::test
