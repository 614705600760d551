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

void gradient_fields(WinogradBackwardFilter& p, Fields& fields) {
  visit_part(p.conv, fields);
  fields.setting("tile", p.tile);
}

// Of Winograd's products, with `moving` more for each value that is transformed.
double winograd_flops(const ConvShape& shape, int64_t tile, double moving = 0) {
  const Tiles tiles(shape, tile);
  return static_cast<double>(tiles.count * tiles.places) *
         (2.0 * shape.c * shape.k + moving * static_cast<double>(shape.c + shape.k));
}

double product_flops(const PackedConvForward& p) {
  const ConvShape shape = conv_shape(p.conv);
  return p.tile == 1 ? shape.flops() : winograd_flops(shape, p.tile);
}

Offer product_engine(const PackedConvForward& p, const Device& device) {
  ConvTask task(p.conv);
  const ImplicitGemm gemm(task);
  task.w = p.packed;
  const Kernels& kernels = kernels_for(cpu_isa());
  const double flops = p.tile == 1 ? gemm.shape.flops() / lanes_used(gemm, kernels)
                                   : winograd_flops(gemm.shape, p.tile, kTransformFlops);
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

Offer gradient_engine(const WinogradBackwardFilter& p, const Device& device) {
  const ConvTask task(p.conv);
  const ImplicitGemm gemm(task);
  const Kernels& kernels = kernels_for(cpu_isa());
  const size_t workspace = winograd_filter_pass_bytes(gemm, kernels, p.tile);
  const double seconds = winograd_flops(gemm.shape, p.tile, kTransformFlops) / device.fp32_flops +
                         streaming_seconds(p, device) +
                         2.0 * static_cast<double>(workspace) / device.bytes_per_second;
  const Kernel kernel = [task, gemm, tile = p.tile, &kernels](const Arguments& arguments) {
    run_winograd_filter_pass(gemm, ConvOperands(task, arguments), kernels, tile);
  };
  return offer(seconds, kernel, workspace);
}

bool can_use_winograd(const ConvTask& task) {
  return task.x.count() > 0 && task.y.count() > 0 &&
         suits_winograd(task, Panels(ImplicitGemm(task), kernels_for(cpu_isa())));
}

}  // namespace

std::vector<PackedConvForward> packed_forms(const ConvForward& conv) {
  if (conv.geometry.unshared || conv.x.count() == 0 || conv.y.count() == 0) return {};
  const ConvTask task(conv);
  const ImplicitGemm gemm(task);
  if (is_depthwise(gemm)) return {};  // its filter is too small to matter
  const Panels panels(gemm, kernels_for(cpu_isa()));
  const auto form = [&](int64_t tile, int64_t taps) {
    const Dims sizes = {panels.count(), taps, gemm.channels, panels.width};
    return PackedConvForward{conv, Tensor::packed(DataType::f32, sizes), tile};
  };
  std::vector<PackedConvForward> forms = {form(1, gemm.shape.taps())};
  if (!can_use_winograd(task)) return forms;
  for (const int64_t tile : kWinogradTiles) forms.push_back(form(tile, (tile + 2) * (tile + 2)));
  return forms;
}

std::vector<WinogradBackwardFilter> winograd_forms(const ConvBackwardFilter& conv) {
  std::vector<WinogradBackwardFilter> forms;
  if (!can_use_winograd(ConvTask(conv))) return forms;
  for (const int64_t tile : kWinogradTiles) forms.push_back({conv, tile});
  return forms;
}

std::optional<ConvForward> as_forward(const Problem& problem) {
  if (const auto* p = problem.as<ConvForward>()) return *p;
  const auto* p = problem.as<ConvBackwardData>();
  if (p == nullptr || !can_use_winograd(ConvTask(*p))) return std::nullopt;
  const ConvShape shape = conv_shape(*p);
  const Dims pad = {2 - shape.pad[1], 2 - shape.pad[2]};
  const Dims pad_after = {2 - shape.pad_after[1], 2 - shape.pad_after[2]};
  if (std::min({pad[0], pad[1], pad_after[0], pad_after[1]}) < 0) return std::nullopt;
  return ConvForward{.x = p->dy,
                     .w = p->w.transpose(0, 1),
                     .y = p->dx,
                     .geometry = {.pad = pad, .pad_after = pad_after, .flip = !shape.flip},
                     .math = p->math,
                     .alpha = p->alpha,
                     .beta = p->beta,
                     .bias = p->bias,
                     .addend = p->addend};
}

const Operation& WinogradBackwardFilter::operation() {
  static const Operation op = define<WinogradBackwardFilter>({
      .name = "conv_wgrad_winograd",
      .fields = gradient_fields,
      .validate = [](const WinogradBackwardFilter& p) { Problem(p.conv).validate(); },
      .flops =
          [](const WinogradBackwardFilter& p) {
            return winograd_flops(conv_shape(p.conv), p.tile);
          },
      .engines = {{"cpu", DeviceKind::cpu, gradient_engine}},
  });
  return op;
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
