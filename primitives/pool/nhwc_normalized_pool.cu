// The fused stem on channels-last tensors: nhwc_pool.cuh's kernels, with batch norm's arithmetic
// applied as x is loaded and as dx is stored.
#include "norm/coefficients.cuh"
#include "pool/engines.hpp"
#include "pool/nhwc_pool.cuh"

namespace cortado::pool {
namespace {

// Blocks a multiprocessor. Told this, the compiler spends registers on loading a window at once.
constexpr int kBlocksEach = 5;

template <class T, int kWindow>
__global__ __launch_bounds__(kThreads, kBlocksEach) void normalized_pool_forward(
    Plane g, Sites outputs, OctetRows<T> x, norm::Normalization<norm::Nhwc<T>> normalization,
    ActivationBounds bounds, OctetRows<T> y, OctetRows<uint8_t> indices, OctetRows<T> winners,
    typename norm::Nhwc<T>::Mask mask) {
  using W = Words<T>;
  // From the last output to the first: the end of x is still in L2.
  const Site o = outputs[outputs.count - 1 - thread_number()];
  wait_for_previous_kernel();
  if (thread_number() >= outputs.count) return;
  const auto k = normalization.load(o.column);
  Maximum<T> best = find_maximum<kWindow>(g, x, o, [&](const Octet<T>& tap) {
    float values[8];
    tap.unpack(values);
    k.apply(values);
    return Octet<T>::pack(values);
  });
  // The activation can wait until now: it changes the winner only where it passes no gradient.
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < W::kCount; ++i) {
    const uint32_t passes = W::activate(bounds, W::of(best.value, i));
    W::of(best.position, i) |= ~passes;
    W::of(best.source, i) &= passes;
    bits |= W::mask_bits(i, passes);
  }
  y.store(o.pixel, o.column, best.value);
  if (indices) index_octet(indices, o.pixel, o.column) = best.indices();
  if (winners) winners.store(o.pixel, o.column, best.source);
  if (mask) mask.at(o.pixel, o.column) = W::mask_byte(bits);
}

template <class T, int kWindow>
__global__ __launch_bounds__(kThreads) void normalized_pool_backward(
    Plane g, Sites cells, OctetRows<T> x, OctetRows<T> dy, OctetRows<uint8_t> indices,
    norm::InputGradient<norm::Nhwc<T>> input_gradient, OctetRows<T> dx) {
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
  if (why.empty()) why = why_not_octets({p.mean, p.variance, p.scale});
  if (why.empty()) why = why_not_octets(others);
  if (why.empty() && !Plane(p.x, pooled, p.geometry).has_cells()) {
    why = "the window is not 2x2 or 3x3 at stride 2";
  }
  return why;
}

}  // namespace

Offer nhwc_normalized_forward(const NormalizedPoolForward& p, const Device& device) {
  std::string why = why_not_stem(p, p.y, {p.shift, p.winners});
  if (why.empty()) why = norm::why_not_mask_rows(p.mask);
  if (!why.empty()) return decline(why);
  const Plane g(p.x, p.y, p.geometry);
  return offer(streaming_seconds(p, device, 0.85), [p, g](const Arguments& args) {
    const Sites outputs = g.outputs(p.x);
    dispatch_floating(p.x.type, [&]<class T>(T) {
      launch(g.small_window() == 3 ? normalized_pool_forward<T, 3> : normalized_pool_forward<T, 2>,
             outputs.how(), args.stream, g, outputs, {args, p.x}, {args, p},
             ActivationBounds(p.activation), {args, p.y}, {args, p.indices}, {args, p.winners},
             {args, p.mask});
    });
  });
}

Offer nhwc_normalized_backward(const NormalizedPoolBackward& p, const Device& device) {
  if (const std::string why = why_not_stem(p, p.dy, {p.dscale, p.dshift, p.dx}); !why.empty()) {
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
