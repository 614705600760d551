// How the depthwise kernels for any shape share the work, and what they would cost.
#include "ops/conv/cost.hpp"
#include "ops/conv/direct/depthwise_kernel.cuh"
#include "ops/conv/direct/direct.hpp"
#include "ops/conv/split.hpp"

namespace cortado::conv::direct {
namespace {

auto depthwise_kernel_for(const ConvTask& task, int width) {
  return dispatch_floating(task.x.type, [&]<class T>(T) {
    if (task.pass == ConvPass::wgrad) {
      return width == 1 ? depthwise_filter<T, 1> : depthwise_filter<T, kVectorWidth>;
    }
    return width == 1 ? depthwise_image<T, 1> : depthwise_image<T, kVectorWidth>;
  });
}

}  // namespace

Offer offer_depthwise(const ConvTask& task, const Device& device) {
  const ImplicitGemm gemm(task);
  const bool is_wgrad = task.pass == ConvPass::wgrad;
  const int width = images_move_in_vectors(task, kVectorWidth) ? kVectorWidth : 1;
  const int64_t taps = gemm.shape.taps();
  const int64_t staged_taps = is_wgrad ? 1 : taps;
  const int64_t vectors_that_fit =
      (kMostSharedBytes / staged_taps - int64_t{sizeof(Line)}) / (width * int64_t{sizeof(float)});
  if (vectors_that_fit < 1) return decline("the depthwise filter does not fit shared memory");
  // With channels apart in memory, threads follow the pixels instead.
  const ChannelBlocks layout(
      gemm.shape.c, width, gemm.source.channel == 1 ? std::min<int64_t>(vectors_that_fit, 64) : 1);
  const size_t shared_bytes =
      is_wgrad ? 0 : taps * (sizeof(Line) + layout.vectors * width * sizeof(float));

  const int64_t kinds =
      layout.blocks.value * (is_wgrad ? ceil_div(taps, kDepthwiseTaps) : gemm.phase_count());
  if (kinds > (1 << 24)) return decline("the problem needs more blocks than a launch has");
  const int64_t batches =
      ceil_div(gemm.shape.n * gemm.phase(0).pixels(), layout.lanes() * (is_wgrad ? 1 : kPixels));
  // Phases differ in cost, and more blocks than fit at once even that out.
  const int64_t slots = kDepthwiseResident * device.processors * (gemm.phase_count() > 1 ? 4 : 1);
  const int64_t wanted = count_workers(batches, kinds, slots);
  std::vector<int64_t> counts = {is_wgrad ? std::min(wanted, most_splits(task)) : wanted};
  if (is_wgrad && counts[0] > 1) counts.push_back(1);

  Offer result;
  for (const int64_t workers : counts) {
    const SplitTask split(task, is_wgrad ? workers : 1);
    const std::vector<LineMap> maps = LineMap::cover(split.gemm(), 1);
    const DepthwiseParams p = {
        .layout = layout,
        .workers = Divisor(workers),
        .split_stride = static_cast<uint32_t>(split.stride()),
        .source_channel_stride = static_cast<uint32_t>(gemm.source.channel),
        .target_channel_stride = static_cast<uint32_t>(gemm.target.channel),
        .addend_channel_stride = static_cast<uint32_t>(gemm.addend.channel),
        .filter_channel_stride = static_cast<uint32_t>(split.gemm().filter_group_stride)};
    // Instructions are the limit: a few to address each vector, and two for each of its elements.
    const double rounds = ceil_div(batches, workers);
    const double loads = is_wgrad ? kDepthwiseTaps : 1.0 * kPixels * taps / gemm.phase_count();
    const double instructions = loads * (8 + 2 * width) + (is_wgrad ? 40 : 60 * kPixels);
    const double round_seconds =
        instructions * kDepthwiseThreads * device.processors / (0.35 * device.fp32_flops);
    const double seconds = launch_seconds(
        {.blocks = 1.0 * kinds * workers,
         .resident = kDepthwiseResident,
         .busy_seconds = rounds * round_seconds,
         .latency_seconds = 2e-6 + rounds * (0.5e-6 + loads * 0.02e-6 + round_seconds),
         .bytes = split.bytes() * 1.2},
        device);
    const unsigned phase_blocks = kinds / gemm.phase_count() * workers;
    result.candidates.push_back(split.candidate(
        "depthwise", seconds + (maps.size() - 1) * kLaunchSeconds, device,
        NamedKernel<DepthwiseParams>{depthwise_kernel_for(task, width),
                                     "ops/conv/direct/depthwise_kernel.cuh",
                                     instance("direct::depthwise_image", task.x.type, width)},
        [=](auto kernel, const ConvOperands& operands, const Arguments& arguments) {
          DepthwiseParams part = p;
          for (const LineMap& map : maps) {
            part.map = map;
            launch(kernel,
                   {phase_blocks * map.phase_count.value,
                    {layout.vectors, layout.lanes()},
                    shared_bytes,
                    true},
                   arguments.stream, part, operands);
          }
        }));
  }
  return result;
}

}  // namespace cortado::conv::direct
