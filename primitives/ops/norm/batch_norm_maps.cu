// The two steps of batch norm that write a whole tensor: forward and backward.
//
// A block of up to 256 threads takes one tile of Strips. A thread starts all its loads, works out
// its coefficients while they are in flight, and stores; it has no loop. Tiles run from the last to
// the first, because the kernel before ran the other way and left its end in L2.
#include "ops/norm/coefficients.cuh"
#include "ops/norm/engines.hpp"

namespace cortado::norm {
namespace {

constexpr int kMaxLanes = 32;

struct Tiles : Strips {
  int depth;  // rows a thread
  unsigned count;

  Tiles(const Tensor& x, int max_depth, const Device& device)
      : Strips(x, kMaxLanes, kBlockThreads) {
    // A small tensor is spread over two blocks a multiprocessor before any thread gets more to do.
    const int64_t blocks = ceil_div(rows, block_rows) * strips;
    depth = static_cast<int>(std::min<int64_t>(ceil_div(blocks, 2 * device.processors), max_depth));
    count = static_cast<unsigned>(ceil_div(rows, block_rows * depth));
  }

  Launch how() const {
    return {.grid = count * strips, .block = dim3(lanes, block_rows), .early = true};
  }

  CORTADO_DEVICE int column() const { return blockIdx.x % strips * lanes + threadIdx.x; }

  // Calls visit(u, row) for each of this thread's rows.
  template <int kDepth, class F>
  CORTADO_DEVICE void for_each_row(const F& visit) const {
    const int64_t first =
        int64_t{count - 1 - blockIdx.x / strips} * (block_rows * depth) + threadIdx.y;
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      const int64_t row = first + u * block_rows;
      if (u < depth && row < rows) visit(u, row);
    }
  }
};

template <class Access>
__global__ __launch_bounds__(kBlockThreads) void batch_norm_forward(
    Tiles tiles, typename Access::Rows x, typename Access::Rows addend, typename Access::Rows y,
    typename Access::Mask mask, Normalization<Access> normalization, ActivationBounds bounds) {
  constexpr int kDepth = Access::kDepth;
  const int column = tiles.column();
  wait_for_previous_kernel();
  if (column >= tiles.columns) return;
  Octet<typename Access::Element> xs[kDepth], addends[kDepth];
  tiles.for_each_row<kDepth>([&](int u, int64_t row) {
    xs[u] = x.load(row, column);
    if (addend) addends[u] = addend.load(row, column);
  });
  const auto k = normalization.load(column);
  tiles.for_each_row<kDepth>([&](int u, int64_t row) {
    float values[8];
    xs[u].unpack(values);
    k.apply(values);
    if (addend) {
      float added[8];
      addends[u].unpack(added);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += added[i];
    }
    auto result = y.round(values);
    const uint8_t bits = activate_octet(bounds, result);
    y.store(row, column, result);
    if (mask) mask.at(row, column) = bits;
  });
}

// The forward pass that RecomputingNormBackward adds. It gives batch_norm_forward's bits.
template <class Access>
struct Repeat {
  typename Access::Rows y;
  Normalization<Access> normalization;
  ActivationBounds bounds;

  template <int kDepth>
  CORTADO_DEVICE void operator()(const Tiles& tiles,
                                 const Octet<typename Access::Element> (&xs)[kDepth]) const {
    const auto k = normalization.load(tiles.column());
    tiles.for_each_row<kDepth>([&](int u, int64_t row) {
      auto result = xs[u];
      normalize_octet(k, bounds, result);
      y.store(row, tiles.column(), result);
    });
  }
};

template <class Access, class... Repeats>
__global__ __launch_bounds__(kBlockThreads) void batch_norm_backward(
    Tiles tiles, typename Access::Rows x, typename Access::Rows dy, typename Access::Rows dx,
    typename Access::Mask mask, InputGradient<Access> gradient, Repeats... repeat) {
  constexpr int kDepth = Access::kDepth;
  const int column = tiles.column();
  wait_for_previous_kernel();
  if (column >= tiles.columns) return;
  Octet<typename Access::Element> xs[kDepth], dys[kDepth];
  unsigned bits[kDepth];
  tiles.for_each_row<kDepth>([&](int u, int64_t row) {
    xs[u] = x.load(row, column);
    dys[u] = dy.load(row, column);
    bits[u] = mask ? mask.at(row, column) : 0xff;
  });
  (repeat(tiles, xs), ...);
  const auto k = gradient.load(column);
  tiles.for_each_row<kDepth>([&](int u, int64_t row) {
    float values[8], g[8];
    xs[u].unpack(values);
    unpack_masked(dys[u], bits[u], g);
    k.apply(values, g);
    dx.store(row, column, Octet<typename Access::Element>::pack(g));
  });
}

template <class Access>
Offer offer_forward(const BatchNormForward& p, const Device& device, double efficiency) {
  const Tiles tiles(p.x, Access::kDepth, device);
  return offer(streaming_seconds(p, device, efficiency), [p, tiles](const Arguments& args) {
    launch(batch_norm_forward<Access>, tiles.how(), args.stream, tiles, {args, p.x},
           {args, p.addend}, {args, p.y}, {args, p.mask}, {args, p},
           ActivationBounds(p.activation));
  });
}

template <class Access>
Offer offer_backward(const BatchNormBackward& p, const Device& device, double efficiency) {
  const Tiles tiles(p.x, Access::kDepth, device);
  return offer(streaming_seconds(p, device, efficiency), [p, tiles](const Arguments& args) {
    launch(batch_norm_backward<Access>, tiles.how(), args.stream, tiles, {args, p.x}, {args, p.dy},
           {args, p.dx}, {args, p.mask}, {args, p});
  });
}

std::string why_not_nhwc(const BatchNormBackward& p) {
  const std::string why =
      why_not_octets({p.x, p.dy, p.dx, p.mean, p.variance, p.scale, p.dscale, p.dshift});
  return why.empty() ? why_not_mask_rows(p.mask) : why;
}

}  // namespace

Offer nhwc_forward(const BatchNormForward& p, const Device& device) {
  std::string why = why_not_octets({p.x, p.addend, p.y, p.mean, p.variance, p.scale, p.shift});
  if (why.empty()) why = why_not_mask_rows(p.mask);
  if (!why.empty()) return decline(why);
  return dispatch_floating(p.x.type,
                           [&]<class T>(T) { return offer_forward<Nhwc<T>>(p, device, 1); });
}

Offer nhwc_backward(const BatchNormBackward& p, const Device& device) {
  if (const std::string why = why_not_nhwc(p); !why.empty()) return decline(why);
  return dispatch_floating(p.x.type,
                           [&]<class T>(T) { return offer_backward<Nhwc<T>>(p, device, 1); });
}

Offer nhwc_recomputing(const RecomputingNormBackward& both, const Device& device) {
  std::string why = why_not_nhwc(both.backward);
  if (why.empty()) why = why_not_octets({both.y, both.shift});
  if (!why.empty()) return decline(why);
  return dispatch_floating(both.y.type, [&]<class T>(T) {
    const Tiles tiles(both.y, Nhwc<T>::kDepth, device);
    return offer(streaming_seconds(both, device), [both, tiles](const Arguments& args) {
      const BatchNormBackward& p = both.backward;
      launch(batch_norm_backward<Nhwc<T>, Repeat<Nhwc<T>>>, tiles.how(), args.stream, tiles,
             {args, p.x}, {args, p.dy}, {args, p.dx}, {args, p.mask}, {args, p},
             {{args, both.y}, {args, both.forward()}, ActivationBounds(both.activation)});
    });
  });
}

Offer general_forward(const BatchNormForward& p, const Device& device) {
  return offer_forward<General>(p, device, 0.3);
}

Offer general_backward(const BatchNormBackward& p, const Device& device) {
  return offer_backward<General>(p, device, 0.3);
}

}  // namespace cortado::norm
