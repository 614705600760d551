// The forms of the CPU engine that no plan of a convolution reaches.
#include "ops/conv/cpu/packed.hpp"
#include "ops/conv/cpu/passes.hpp"
#include "ops/conv/cpu/vector_loops.hpp"
#include "primitives/conv/random_problems.hpp"
#include "support/sampler.hpp"
#include "verify/workload.hpp"

namespace cortado::test {
namespace {

// AVX-512's width and panel size, compiled so that any processor can run them.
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

// Returns how many forms there were.
size_t check_packed_forms(const Problem& problem) {
  Stream stream(Device::cpu());
  verify::Workload workload(problem, stream);
  const std::vector<PackedConvForward> forms = packed_forms(*problem.as<ConvForward>());
  for (const PackedConvForward& form : forms) {
    const Buffer packed(Device::cpu(), form.packed.bytes());
    stream.fill(packed.data(), 0xff, packed.size());
    Bindings bindings = workload.bindings();
    bindings.bind(form.packed, packed.data());
    workload.reset_outputs();
    Plan(PackFilter{form}, Device::cpu()).run(bindings, nullptr, stream);
    Plan(form, Device::cpu()).run(bindings, nullptr, stream);
    EXPECT_EQ(verify::ConvSamples(problem, workload, 2000).check(workload), "")
        << problem.to_string() << " with tiles of " << form.tile;
  }
  return forms.size();
}

TEST(ConvCpu, PackedFiltersMatchTheReference) {
  size_t forms = 0;
  for (uint64_t seed = 1; seed <= 150; ++seed) {
    const Problem problem = Problem::parse(random_conv_case(seed, 3e5).problem.to_string());
    if (problem.as<ConvForward>() != nullptr) forms += check_packed_forms(problem);
  }
  EXPECT_GT(forms, 20);
}

TEST(ConvCpu, WinogradsFormsMatchTheReference) {
  for (uint64_t seed = 1; seed <= 40; ++seed) {
    Sampler s(seed);
    const auto image = [](const Dims& sizes) {
      return Tensor::channels_last(DataType::f32, sizes);
    };
    const int64_t channels = 16 * s.between(1, 12), columns = 16 * s.between(1, 10);
    ConvForward p{.x = image({s.between(1, 4), channels, s.between(3, 30), s.between(3, 30)}),
                  .w = image({columns, channels, 3, 3}),
                  .geometry = {.pad = {s.between(0, 2), s.between(0, 2)},
                               .pad_after = {s.between(0, 2), s.between(0, 2)},
                               .flip = s.one_in(4)},
                  .alpha = s.pick({1.0F, 0.5F}),
                  .beta = s.pick({0.0F, 2.0F}),
                  .bias = s.maybe(Tensor::packed(DataType::f32, {columns})),
                  .activation = s.activation()};
    p.y = image(conv_output_sizes(p.x.sizes, p.w.sizes, p.geometry));
    p.addend = s.maybe(Tensor::like(p.y));
    EXPECT_EQ(check_packed_forms(p), cpu_isa() == CpuIsa::portable ? 1 : 3);
  }
}

}  // namespace
}  // namespace cortado::test
