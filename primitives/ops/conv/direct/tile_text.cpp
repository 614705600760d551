// A tiling as the constant that NVRTC compiles the kernel with.
#include "cortado/require.hpp"
#include "ops/conv/direct/tile_plans.hpp"
#include "ops/conv/operands.hpp"

namespace cortado::conv::direct {

KernelText text_of(const FusedTask& task, const Tiling& t) {
  const auto axis = [](const TileAxis& a) {
    return fmt::format("{{{}, {}, {}, {}, {}, {}, {}, {}, {}}}", a.taps, a.stride, a.dilation,
                       a.pad, a.spreads, a.source_size, a.target_size, a.targets, a.threads);
  };
  const auto strides = [](const ImageStrides* first, int count) {
    std::string list;
    for (const ImageStrides* s = first; s < first + count; ++s)
      list += fmt::format("{{{}, {}, {}}}, ", s->image, s->row, s->column);
    return list;
  };
  return task.code.kernel(
      "ops/conv/direct/tiles_kernel.cuh", "cortado::conv::direct::depthwise_tiles",
      sizeof(TileParams) + sizeof(ConvOperands),
      fmt::format("#include \"ops/conv/direct/tiling.cuh\"\nnamespace cortado::conv::direct {{\n"
                  "using T = {};\nconstexpr bool kIsFilterPass = {};\n"
                  "constexpr Tiling kTiling = {{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, "
                  "Activation({}), {}{}{{{}}}, {{{}}}}};\n}}\n",
                  device_type(task.x.type), task.pass == ConvPass::wgrad, axis(t.h), axis(t.w),
                  t.images, t.channels, t.slab, t.vector, t.element_bytes, t.resident, t.fetched,
                  t.adds, t.sums, static_cast<int>(t.activation), strides(&t.source, 1),
                  strides(&t.target, 1), strides(t.fetched_strides, t.fetched),
                  strides(t.outputs, static_cast<int>(task.code.outputs.size()))));
}

}  // namespace cortado::conv::direct
