// 1-D and 2-D pooling of any channel count and layout, in 32-bit arithmetic: a thread an element.
// Threads follow the layout of the larger image. The backward kernel gathers, with no atomics.
#include "ops/pool/engines.hpp"
#include "ops/pool/nhwc_pool.cuh"
#include "plan/streaming.hpp"

namespace cortado::pool {
namespace {

// A tensor of any strides, which may be absent.
template <class T>
struct Image {
  T* data;
  uint32_t n = 0, c = 0, h = 0, w = 0;

  Image(const Arguments& arguments, const Tensor& tensor) : data(arguments.data<T>(tensor)) {
    if (!tensor) return;
    n = tensor.strides[0];
    c = tensor.strides[1];
    h = tensor.rank() == 4 ? tensor.strides[2] : 0;
    w = tensor.strides.back();
  }
  // The site's image and channel, at another pixel.
  CORTADO_DEVICE T& operator()(const Site& site, int i, int j) const {
    return data[site.n * n + site.column * c + i * h + j * w];
  }
};

// Numbers the elements of N images. A Site's column is its channel.
struct Elements {
  Divisor channels, width, height;
  uint32_t count;
  bool channels_last;

  Elements(const Tensor& x, int64_t images, int h, int w)
      : channels(x.sizes[1]),
        width(w),
        height(h),
        count(images * x.sizes[1] * h * w),
        channels_last(x.strides[1] == 1) {}

  Launch how() const {
    return {.grid = ceil_div(count, kThreads), .block = kThreads, .early = true};
  }
  CORTADO_DEVICE Site operator[](uint32_t i) const {
    Site site = {};
    if (channels_last) site.column = channels.split(i);
    site.w = width.split(i);
    site.h = height.split(i);
    if (!channels_last) site.column = channels.split(i);
    site.n = i;
    return site;
  }
};

// kWindow is Plane::small_window(). No load is conditional, so a small window's are all in flight
// at once: a tap in the padding reads the nearest real element, and ignores it.
template <class T, int kWindow>
__global__ __launch_bounds__(kThreads) void plane_pool_forward(Plane g, Elements outputs,
                                                               Image<T> x, Image<T> y,
                                                               Image<uint8_t> indices) {
  const Site o = outputs[thread_number()];
  wait_for_previous_kernel();
  if (thread_number() >= outputs.count) return;
  const int height = kWindow != 0 ? kWindow : g.h.window;
  const int width = kWindow != 0 ? kWindow : g.w.window;
  float sum = 0, best = 0;
  int winner = -1;
#pragma unroll 3
  for (int r = 0; r < height; ++r) {
#pragma unroll 3
    for (int s = 0; s < width; ++s) {
      const int i = g.h.origin(o.h) + r, j = g.w.origin(o.w) + s;
      const int near_i = clamp_to(i, g.h.input), near_j = clamp_to(j, g.w.input);
      const float value = x(o, near_i, near_j);
      const bool real = i == near_i && j == near_j;
      const bool wins = real && (winner < 0 || beats(value, best));
      sum += real ? value : 0;
      best = wins ? value : best;
      winner = wins ? r * width + s : winner;
    }
  }
  y(o, o.h, o.w) =
      g.mode == PoolMode::max ? best : sum / (g.h.divisor(g.mode, o.h) * g.w.divisor(g.mode, o.w));
  if (indices.data != nullptr) indices(o, o.h, o.w) = static_cast<uint8_t>(winner);
}

// A thread takes its element in several images, which share the search for its windows and wait
// for their loads together.
constexpr int kImagesEach = 4;

template <class T>
__global__ __launch_bounds__(kThreads) void plane_pool_backward(Plane g, Elements inputs,
                                                                int images, Divisor stride_h,
                                                                Divisor stride_w, Image<T> dy,
                                                                Image<uint8_t> indices,
                                                                Image<T> dx) {
  const Site at = inputs[thread_number()];
  const auto in_image = [&](int k) {
    return Site{.n = min(at.n * kImagesEach + k, images - 1), .column = at.column};
  };
  const Range<int> rows = windows_holding(g.h, stride_h, at.h);
  const Range<int> columns = windows_holding(g.w, stride_w, at.w);
  wait_for_previous_kernel();
  if (thread_number() >= inputs.count) return;
  const bool routed = g.mode == PoolMode::max;
  float sums[kImagesEach] = {};
  for (int p = rows.first; p < rows.end; ++p) {
#pragma unroll 1
    for (int q = columns.first; q < columns.end; ++q) {
      const int position = (at.h - g.h.origin(p)) * g.w.window + at.w - g.w.origin(q);
      const float share = routed ? 1 : 1.0F / (g.h.divisor(g.mode, p) * g.w.divisor(g.mode, q));
#pragma unroll
      for (int k = 0; k < kImagesEach; ++k) {
        const float value = dy(in_image(k), p, q);
        const int winner = routed ? indices(in_image(k), p, q) : position;
        sums[k] += winner == position ? value * share : 0;
      }
    }
  }
#pragma unroll
  for (int k = 0; k < kImagesEach; ++k) {
    if (at.n * kImagesEach + k < images) dx(in_image(k), at.h, at.w) = sums[k];
  }
}

template <class T>
void run_plane_forward(const PoolForward& p, const Arguments& args) {
  const Plane g(p.x, p.y, p.geometry);
  const Elements outputs(p.x, p.x.sizes[0], g.h.output, g.w.output);
  const auto kernel = g.small_window() == 3   ? plane_pool_forward<T, 3>
                      : g.small_window() == 2 ? plane_pool_forward<T, 2>
                                              : plane_pool_forward<T, 0>;
  launch(kernel, outputs.how(), args.stream, g, outputs, {args, p.x}, {args, p.y},
         {args, p.indices});
}

template <class T>
void run_plane_backward(const PoolBackward& p, const Arguments& args) {
  const Plane g(p.dx, p.dy, p.geometry);
  const Elements inputs(p.dx, ceil_div(p.dx.sizes[0], kImagesEach), g.h.input, g.w.input);
  launch(plane_pool_backward<T>, inputs.how(), args.stream, g, inputs,
         static_cast<int>(p.dx.sizes[0]), Divisor(g.h.stride), Divisor(g.w.stride), {args, p.dy},
         {args, p.indices}, {args, p.dx});
}

std::string obstacle(const Tensor& x, const Tensor& y, const Tensor& indices,
                     const PoolGeometry& geometry) {
  for (const Tensor& tensor : {x, y, indices}) {
    if (tensor && std::max(tensor.count(), tensor.extent()) > INT_MAX) {
      return "a tensor spans more than 2^31 elements";
    }
  }
  return why_not_a_plane(x, y, indices, geometry);
}

// Where the two images' layouts differ, the smaller is moved an element to a sector.
double layout_share(const Tensor& x, const Tensor& y) {
  return (x.strides[1] == 1) == (y.strides[1] == 1) ? 1 : 0.8;
}

}  // namespace

Offer plane_forward(const PoolForward& p, const Device& device) {
  if (std::string why = obstacle(p.x, p.y, p.indices, p.geometry); !why.empty())
    return decline(why);
  const auto run = dispatch_floating(p.x.type, []<class T>(T) { return &run_plane_forward<T>; });
  return offer_streaming(p, device, run, 0.27 * layout_share(p.x, p.y));
}

Offer plane_backward(const PoolBackward& p, const Device& device) {
  if (std::string why = obstacle(p.dx, p.dy, p.indices, p.geometry); !why.empty()) {
    return decline(why);
  }
  const auto run = dispatch_floating(p.dx.type, []<class T>(T) { return &run_plane_backward<T>; });
  return offer_streaming(p, device, run, 0.2 * layout_share(p.dx, p.dy));
}

}  // namespace cortado::pool
