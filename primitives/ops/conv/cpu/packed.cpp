#include "ops/conv/cpu/packed.hpp"

#include "ops/conv/cpu/winograd.hpp"
#include "plan/operation.hpp"

namespace cortado {
namespace {

using namespace conv;
using namespace conv::cpu;

// What moving one value into or out of Winograd's form costs, in the operations of a product.
constexpr double kTransformFlops = 40;

void product_fields(PackedConvForward& p, Fields& fields) {
  std::swap(p.conv.w, p.packed);
  visit_part(p.conv, fields);
  std::swap(p.conv.w, p.packed);
  fields.setting("filter", p.conv.w.sizes);
  fields.setting("tile", p.tile);
}

void packing_fields(PackFilter& p, Fields& fields) {
  fields.input("w", p.product.conv.w);
  fields.output("packed", p.product.packed);
  fields.setting("tile", p.product.tile);
}

double product_flops(const PackedConvForward& p) {
  const ConvShape shape = conv_shape(p.conv);
  if (p.tile == 1) return shape.flops();
  return 2.0 * winograd_tiles(shape, p.tile) * p.packed.sizes[1] * shape.c * shape.k;
}

Offer product_engine(const PackedConvForward& p, const Device& device) {
  ConvTask task(p.conv);
  const ImplicitGemm gemm(task);
  task.w = p.packed;
  const Kernels& kernels = kernels_for(cpu_isa());
  double flops = gemm.shape.flops() / Panels(gemm, kernels).lanes_used();
  if (p.tile > 1) {
    const double values = static_cast<double>(winograd_tiles(gemm.shape, p.tile)) *
                          static_cast<double>(p.packed.sizes[1]);
    flops = values * (2.0 * gemm.shape.c * gemm.shape.k +
                      kTransformFlops * static_cast<double>(gemm.shape.c + gemm.shape.k));
  }
  return offer(flops / device.fp32_flops + streaming_seconds(p, device),
               [task, gemm, tile = p.tile, &kernels](const Arguments& arguments) {
                 const ConvOperands operands(task, arguments);
                 if (tile > 1) return run_winograd(gemm, operands, kernels, tile);
                 run_packed_pass(gemm, operands, kernels);
               });
}

Offer packing_engine(const PackFilter& p, const Device& device) {
  const ImplicitGemm gemm{ConvTask(p.product.conv)};
  return offer(streaming_seconds(p, device), [p = p.product, gemm](const Arguments& arguments) {
    const Panels panels(gemm, kernels_for(cpu_isa()));
    auto* packed = arguments.data<float>(p.packed);
    if (p.tile > 1)
      return pack_for_winograd(gemm, panels, arguments.data<float>(p.conv.w), p.tile, packed);
    pack_filter(gemm, gemm.phase(0), panels, p.conv.w.type, arguments.data(p.conv.w), packed);
  });
}

}  // namespace

std::vector<PackedConvForward> packed_forms(const ConvForward& conv) {
  if (conv.geometry.unshared || conv.x.count() == 0 || conv.y.count() == 0) return {};
  const ConvTask task(conv);
  const ImplicitGemm gemm(task);
  const Panels panels(gemm, kernels_for(cpu_isa()));
  const auto form = [&](int64_t tile, int64_t taps) {
    const Dims sizes = {panels.count(), taps, gemm.channels, panels.width};
    return PackedConvForward{conv, Tensor::packed(DataType::f32, sizes), tile};
  };
  std::vector<PackedConvForward> forms = {form(1, gemm.shape.taps())};
  for (const int64_t tile : kWinogradTiles) {
    if (suits_winograd(task, panels)) forms.push_back(form(tile, (tile + 2) * (tile + 2)));
  }
  return forms;
}

const Operation& PackedConvForward::operation() {
  static const Operation op = define<PackedConvForward>({
      .name = "conv_fprop_packed",
      .fields = product_fields,
      .validate = [](const PackedConvForward& p) { Problem(p.conv).validate(); },
      .flops = product_flops,
      .engines = {{"cpu", DeviceKind::cpu, product_engine}},
  });
  return op;
}

const Operation& PackFilter::operation() {
  static const Operation op = define<PackFilter>({
      .name = "conv_pack_filter",
      .fields = packing_fields,
      .validate = [](const PackFilter& p) { Problem(p.product).validate(); },
      .engines = {{"cpu", DeviceKind::cpu, packing_engine}},
  });
  return op;
}

}  // namespace cortado
