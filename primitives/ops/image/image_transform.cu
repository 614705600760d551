// ImageTransform on the GPU.
//
// In the vector kernel a thread makes eight consecutive pixels, which for C channels are C whole
// 16-byte stores (2 C in f32). It reads single bytes, since a crop starts anywhere; a warp's reads
// cover a few adjacent cache lines, and all 8 C of a thread's are in flight at once.
#include <algorithm>

#include "cuda/kernel.cuh"
#include "ops/image/engines.hpp"

namespace cortado {
namespace {

constexpr int kThreads = 256;
constexpr int kPixels = 8;

// Index is 32-bit in the vector kernel and 64-bit in the general one.
template <class Index>
struct Source {
  const void* x;
  const int32_t* placements;
  const int32_t* indices;
  const float* mean;
  const float* scale;
  Index strides[4];
  Index images, height, width, columns;
  bool mean_is_image;
};

template <class Index>
Source<Index> describe(const ImageTransform& p, const Arguments& args) {
  Source<Index> source{};
  source.x = args.data(p.x);
  source.placements = args.data<const int32_t>(p.placements);
  source.indices = args.data<const int32_t>(p.indices);
  source.mean = args.data<const float>(p.mean);
  source.scale = args.data<const float>(p.scale);
  for (int axis = 0; axis < 4; ++axis) source.strides[axis] = static_cast<Index>(p.x.strides[axis]);
  source.images = static_cast<Index>(p.x.sizes[0]);
  source.height = static_cast<Index>(p.x.sizes[2]);
  source.width = static_cast<Index>(p.x.sizes[3]);
  source.columns = static_cast<Index>(p.y.sizes[3]);
  source.mean_is_image = p.mean.rank() == 3;
  return source;
}

// Where an output pixel comes from. Both offsets are of channel 0, and always safe to read.
template <class Index>
struct Pixel {
  Index offset;
  Index mean_offset;
  bool inside;
};

// Where an output image comes from.
template <class Index>
struct Placement {
  Index image;
  int top, left, mirror;
};

template <class Index>
CORTADO_DEVICE Placement<Index> placement_of(const Source<Index>& s, int64_t n) {
  const Index image = s.indices == nullptr
                          ? static_cast<Index>(n)
                          : min(max(Index{__ldg(s.indices + n)}, Index{0}), s.images - 1);
  if (s.placements == nullptr) return {image, 0, 0, 0};
  const int32_t* row = s.placements + 3 * n;
  return {image, __ldg(row), __ldg(row + 1), __ldg(row + 2)};
}

template <class Index>
CORTADO_DEVICE Pixel<Index> locate(const Source<Index>& s, Placement<Index> placement, Index i,
                                   Index j) {
  const Index h = placement.top + i;
  const Index w = placement.left + (placement.mirror != 0 ? s.columns - 1 - j : j);
  const Index near_h = min(max(h, Index{0}), s.height - 1);
  const Index near_w = min(max(w, Index{0}), s.width - 1);
  return {placement.image * s.strides[0] + near_h * s.strides[2] + near_w * s.strides[3],
          near_h * s.width + near_w, h == near_h && w == near_w};
}

template <class In, class Out, int C>
__global__ void __launch_bounds__(kThreads)
    vector_transform(Source<int> s, Out* y, Divisor columns, Divisor rows, uint32_t pixels) {
  const uint32_t first = (blockIdx.x * kThreads + threadIdx.x) * kPixels;
  if (first >= pixels) return;
  uint32_t n = first;
  uint32_t j = columns.split(n);
  uint32_t i = rows.split(n);
  Placement<int> placement = placement_of(s, n);

  Pixel<int> from[kPixels];
#pragma unroll
  for (int k = 0; k < kPixels; ++k) {
    from[k] = locate<int>(s, placement, i, j);
    // Past the batch's end, the last pixel repeats and is not stored.
    if (first + k + 1 < pixels && ++j == columns.value) {
      j = 0;
      if (++i == rows.value) {
        i = 0;
        placement = placement_of(s, ++n);
      }
    }
  }

  float values[C][kPixels];  // in the order of y: element e is at [e / 8][e % 8]
#pragma unroll
  for (int c = 0; c < C; ++c) {
    const In* x = static_cast<const In*>(s.x) + c * s.strides[1];
    const float shift = s.mean != nullptr && !s.mean_is_image ? __ldg(s.mean + c) : 0.0F;
    const float factor = s.scale != nullptr ? __ldg(s.scale + c) : 1.0F;
#pragma unroll
    for (int k = 0; k < kPixels; ++k) {
      const float pixel = static_cast<float>(__ldg(x + from[k].offset));
      const float mean =
          s.mean_is_image ? __ldg(s.mean + c * s.height * s.width + from[k].mean_offset) : shift;
      const int e = k * C + c;
      values[e / 8][e % 8] = ((from[k].inside ? pixel : 0.0F) - mean) * factor;
    }
  }

  Out* to = y + int64_t{first} * C;
  if (first + kPixels <= pixels) {
#pragma unroll
    for (int c = 0; c < C; ++c) Octet<Out>::pack(values[c]).store(to + 8 * c);
  } else {
#pragma unroll
    for (int e = 0; e < kPixels * C; ++e) {
      if (first + e / C < pixels) to[e] = static_cast<Out>(values[e / 8][e % 8]);
    }
  }
}

struct Target {
  void* y;
  DataType type;
  int64_t strides[4];
  int64_t channels, rows, count;
};

__global__ void __launch_bounds__(kThreads)
    general_transform(Source<int64_t> s, DataType x_type, Target t) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x; at < t.count; at += step) {
    const int64_t c = at % t.channels, pixel = at / t.channels;
    const int64_t j = pixel % s.columns, i = pixel / s.columns % t.rows;
    const int64_t n = pixel / s.columns / t.rows;
    const Pixel<int64_t> from = locate(s, placement_of(s, n), i, j);
    float value = from.inside ? load_as_float(x_type, s.x, from.offset + c * s.strides[1]) : 0.0F;
    if (s.mean != nullptr) {
      value -= s.mean[s.mean_is_image ? c * s.height * s.width + from.mean_offset : c];
    }
    if (s.scale != nullptr) value *= s.scale[c];
    const int64_t to = n * t.strides[0] + c * t.strides[1] + i * t.strides[2] + j * t.strides[3];
    store_from_float(t.type, t.y, to, value);
  }
}

template <class In, class Out>
void launch_vector(const ImageTransform& p, const Arguments& args) {
  const decltype(&vector_transform<In, Out, 1>) kernels[] = {
      vector_transform<In, Out, 1>, vector_transform<In, Out, 2>, vector_transform<In, Out, 3>,
      vector_transform<In, Out, 4>};
  const int64_t pixels = p.y.count() / p.y.sizes[1];
  const auto blocks = static_cast<unsigned>(ceil_div(pixels, kThreads * kPixels));
  launch(kernels[p.y.sizes[1] - 1], {.grid = dim3(blocks), .block = dim3(kThreads)}, args.stream,
         describe<int>(p, args), args.data<Out>(p.y), Divisor(p.y.sizes[3]), Divisor(p.y.sizes[2]),
         static_cast<uint32_t>(pixels));
}

}  // namespace

Offer vector_image_transform(const ImageTransform& problem, const Device& device) {
  if (problem.x.type != DataType::u8) return decline("x is not u8");
  if (problem.y.sizes[1] > 4) return decline("there are more than 4 channels");
  if (!problem.y.is_channels_last() || problem.y.alignment() < 16) {
    return decline("y is not channels last and aligned to 16 bytes");
  }
  if (std::max({problem.x.extent(), problem.x.count(), problem.y.count()}) > INT32_MAX) {
    return decline("the batch has 2^31 elements or more");
  }
  return offer(streaming_seconds(problem, device, 0.7), [p = problem](const Arguments& args) {
    dispatch_floating(p.y.type, [&](auto out) { launch_vector<uint8_t, decltype(out)>(p, args); });
  });
}

Offer general_image_transform(const ImageTransform& problem, const Device& device) {
  const int64_t blocks =
      std::min<int64_t>(ceil_div(problem.y.count(), kThreads), 32 * device.processors);
  return offer(streaming_seconds(problem, device, 0.1),
               [p = problem, blocks](const Arguments& args) {
                 const Dims& out = p.y.strides;
                 const Target target{args.data(p.y), p.y.type,     {out[0], out[1], out[2], out[3]},
                                     p.y.sizes[1],   p.y.sizes[2], p.y.count()};
                 launch(general_transform,
                        {.grid = dim3(static_cast<unsigned>(blocks)), .block = dim3(kThreads)},
                        args.stream, describe<int64_t>(p, args), p.x.type, target);
               });
}

}  // namespace cortado
