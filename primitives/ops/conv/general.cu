// The general engine's host side: its tiles, and what each would cost.
#include <algorithm>

#include "ops/conv/cost.hpp"
#include "ops/conv/engines.hpp"
#include "ops/conv/general_kernel.cuh"
#include "ops/conv/split.hpp"

namespace cortado::conv {
namespace general {
namespace {

struct Variant {
  int rows;
  int columns;
  bool wide;          // 64-bit indices
  double efficiency;  // the share of the FP32 rate that its main loop reaches
  void (*kernel)(Parameters, ConvOperands);
};

const Variant kVariants[] = {
    {128, 64, false, 0.55, general_implicit_gemm<uint32_t, 128, 64>},
    {64, 32, false, 0.28, general_implicit_gemm<uint32_t, 64, 32>},
    {128, 16, false, 0.22, general_implicit_gemm<uint32_t, 128, 16>},
    {64, 32, true, 0.18, general_implicit_gemm<uint64_t, 64, 32>},
};

// Whether offsets, counts and places all leave room to spare in 32 bits.
bool fits_32_bits(const ConvTask& task) {
  if (!task.has_32_bit_offsets()) return false;
  const ConvShape& s = task.shape;
  for (int axis = 0; axis < kConvAxes; ++axis) {
    if (s.input[axis] + s.pad[axis] + s.pad_after[axis] > (1 << 28)) return false;
  }
  return true;
}

}  // namespace
}  // namespace general

Offer general_engine(const FusedTask& task, const Device& device) {
  using namespace general;
  if (std::string why = obstacle_to_target_writer(task); !why.empty()) return decline(why);
  const ImplicitGemm gemm(task);
  const bool is_wgrad = task.pass == ConvPass::wgrad;
  const int64_t pixels = gemm.shape.n * gemm.phase(0).pixels();
  const int64_t taps =
      ceil_div(gemm.channels * gemm.shape.taps(), gemm.shape.unshared ? 1 : gemm.phase_count());
  const int64_t steps = ceil_div(is_wgrad ? pixels : taps, kDepth);
  const bool source_channels_last = gemm.source.channel == 1;
  const bool target_channels_last = gemm.target.channel == 1;

  Offer result;
  for (const Variant& variant : kVariants) {
    if (!variant.wide && !fits_32_bits(task)) continue;
    const int64_t row_tiles = ceil_div(is_wgrad ? taps : pixels, variant.rows);
    const int64_t column_tiles = ceil_div(gemm.columns, variant.columns);
    const int64_t tiles = row_tiles * column_tiles * gemm.shape.groups * gemm.phase_count();
    constexpr int kResident = 2;
    for (const int64_t splits : split_counts(task, tiles, steps, kResident * device.processors)) {
      const SplitTask split(task, splits);
      const Parameters p = {
          .gemm = split.gemm(),
          .row_tiles = row_tiles,
          .column_tiles = column_tiles,
          .splits = splits,
          .split_stride = split.stride(),
          .items = tiles * splits,
          .source_along_depth = source_channels_last != is_wgrad,
          .plain_along_depth = is_wgrad ? !target_channels_last : gemm.filter_column_stride != 1,
          .result_along_rows = is_wgrad || !target_channels_last};
      const double step_seconds = 2.0 * variant.rows * variant.columns * kDepth *
                                  device.processors / (device.fp32_flops * variant.efficiency);
      const double block_steps = ceil_div(steps, splits);
      const double seconds =
          launch_seconds({.blocks = static_cast<double>(p.items),
                          .resident = kResident,
                          .busy_seconds = (block_steps + 3) * step_seconds,
                          .latency_seconds = 3e-6 + (block_steps + 3) * (0.4e-6 + step_seconds),
                          // Moving single elements, it cannot keep memory as busy as sm80 does.
                          .bytes = 1.5 * split.bytes()},
                         device);
      const Launch how = {.grid = static_cast<unsigned>(std::min<int64_t>(p.items, 1 << 24)),
                          .block = kThreads,
                          .early = true};
      result.candidates.push_back(split.candidate(
          std::to_string(variant.rows) + "x" + std::to_string(variant.columns) +
              (variant.wide ? "w" : ""),
          seconds, device,
          NamedKernel<Parameters>{
              variant.kernel, "ops/conv/general_kernel.cuh",
              instance("general::general_implicit_gemm", variant.wide ? "uint64_t" : "uint32_t",
                       variant.rows, variant.columns)},
          [p, how](auto kernel, const ConvOperands& operands, const Arguments& arguments) {
            launch(kernel, how, arguments.stream, p, operands);
          }));
    }
  }
  return result;
}

}  // namespace cortado::conv
