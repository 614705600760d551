// The fused stem on channels-last tensors: nhwc_pool.cuh's kernels, with the scale's sign applied
// as x is loaded, and batch norm's arithmetic as dx is stored.
#include "ops/norm/coefficients.cuh"
#include "ops/pool/engines.hpp"
#include "ops/pool/nhwc_pool.cuh"

namespace cortado::pool {
namespace {

// Blocks a multiprocessor. Told this, the compiler spends registers on loading a window at once.
constexpr int kBlocksEach = 5;
constexpr int kFloatBlocksEach = 3;  // in the backward pass, which would spill with more

template <class T, int kWindow>
__global__ __launch_bounds__(kThreads,
                             kBlocksEach) void pool_winners(Plane g, Sites outputs, OctetRows<T> x,
                                                            typename norm::Nhwc<T>::Channels scale,
                                                            OctetRows<T> winners,
                                                            OctetRows<uint8_t> indices) {
  using W = Words<T>;
  // From the last output to the first: the end of x is still in L2.
  const Site o = outputs[outputs.count - 1 - thread_number()];
  wait_for_previous_kernel();
  if (thread_number() >= outputs.count) return;
  float scales[8];
  scale.load(o.column, scales, 1);
#pragma unroll
  for (float& each : scales) each = each > 0 ? 1 : each < 0 ? -1 : 0;
  Octet<T> signs = Octet<T>::pack(scales);
  const Maximum<T> best = find_maximum<kWindow>(g, x, o, [&](Octet<T> tap) {
#pragma unroll
    for (int i = 0; i < W::kCount; ++i) W::of(tap, i) = W::times(W::of(tap, i), W::of(signs, i));
    return tap;
  });
  winners.store(o.pixel, o.column, best.source);
  if (indices) index_octet(indices, o.pixel, o.column) = best.indices();
}

template <class T, int kWindow>
__global__ __launch_bounds__(
    kThreads,
    sizeof(T) == 2
        ? kBlocksEach
        : kFloatBlocksEach) void normalized_pool_backward(Plane g, Sites cells, OctetRows<T> x,
                                                          OctetRows<T> dy,
                                                          OctetRows<uint8_t> indices,
                                                          norm::InputGradient<norm::Nhwc<T>>
                                                              input_gradient,
                                                          OctetRows<T> dx) {
  const Site cell = cells[thread_number()];
  wait_for_previous_kernel();
  if (thread_number() >= cells.count) return;
  Octet<T> xs[2][2];
  for_each_in_cell(g, cell,
                   [&](int a, int b, uint32_t pixel) { xs[a][b] = x.load(pixel, cell.column); });
  const CellGradient<T, kWindow> gradient(g, dy, indices, cell);
  const auto k = input_gradient.load(cell.column);
  for_each_in_cell(g, cell, [&](int a, int b, uint32_t pixel) {
    float values[8], sums[8];
    xs[a][b].unpack(values);
    gradient.gather(a, b, sums);
    k.apply(values, sums);
    dx.store(pixel, cell.column, Octet<T>::pack(sums));
  });
}

// Both passes ask this, so that they accept the same stems.
template <class P>
std::string why_not_stem(const P& p, const Tensor& pooled, std::initializer_list<Tensor> others) {
  std::string why = why_not_nhwc(p.x, pooled, p.indices, p.geometry);
  if (why.empty()) why = why_not_octets(others);
  if (why.empty() && !Plane(p.x, pooled, p.geometry).has_cells()) {
    why = "the window is not 2x2 or 3x3 at stride 2";
  }
  return why;
}

}  // namespace

Offer nhwc_winners(const PoolWinners& p, const Device& device) {
  if (const std::string why = why_not_stem(p, p.winners, {p.scale}); !why.empty())
    return decline(why);
  const Plane g(p.x, p.winners, p.geometry);
  return offer(streaming_seconds(p, device, 0.9), [p, g](const Arguments& args) {
    const Sites outputs = g.outputs(p.x);
    dispatch_floating(p.x.type, [&]<class T>(T) {
      launch(g.small_window() == 3 ? pool_winners<T, 3> : pool_winners<T, 2>, outputs.how(),
             args.stream, g, outputs, {args, p.x}, {args, p.scale}, {args, p.winners},
             {args, p.indices});
    });
  });
}

Offer nhwc_normalized_backward(const NormalizedPoolBackward& p, const Device& device) {
  if (const std::string why =
          why_not_stem(p, p.dy, {p.mean, p.variance, p.scale, p.dscale, p.dshift, p.dx});
      !why.empty()) {
    return decline(why);
  }
  const Plane g(p.x, p.dy, p.geometry);
  return offer(streaming_seconds(p, device, 0.9), [p, g](const Arguments& args) {
    const Sites cells = g.cells(p.x);
    dispatch_floating(p.x.type, [&]<class T>(T) {
      launch(
          g.small_window() == 3 ? normalized_pool_backward<T, 3> : normalized_pool_backward<T, 2>,
          cells.how(), args.stream, g, cells, {args, p.x}, {args, p.dy}, {args, p.indices},
          {args, p}, {args, p.dx});
    });
  });
}

}  // namespace cortado::pool
