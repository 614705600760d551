// Resize on the GPU. A thread takes one target pixel: eight of
// its channels where those can be moved at once, and otherwise one.
#include "cuda/octets.cuh"
#include "ops/resize/weights.hpp"

namespace cortado::resize {
namespace {

constexpr int kThreads = 256;

struct Image {
  void* data;
  int64_t strides[4];

  Image(const Arguments& arguments, const Tensor& t)
      : data(arguments.data(t)), strides{t.strides[0], t.strides[1], t.strides[2], t.strides[3]} {}

  template <class T>
  CORTADO_DEVICE T* at(int64_t n, int64_t c, int64_t row, int64_t column) const {
    return static_cast<T*>(data) + n * strides[0] + c * strides[1] + row * strides[2] +
           column * strides[3];
  }
};

struct Sizes {
  int64_t images, vectors, height, width;
  bool channels_first;  // neighbouring threads take neighbouring channels
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    resize_image(Image source, Image target, Sizes s, Axis rows, Axis columns) {
  wait_for_previous_kernel();
  const int64_t count = s.images * s.vectors * s.height * s.width;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count;
       i += int64_t{gridDim.x} * kThreads) {
    int64_t n = i;
    int64_t c = s.channels_first ? split_index(n, s.vectors) : 0;
    const int64_t column = split_index(n, s.width), row = split_index(n, s.height);
    if (!s.channels_first) c = split_index(n, s.vectors);
    float sums[kWidth] = {};
    for_each_source(rows, columns, row, column, [&](int64_t y, int64_t x, float weight) {
      const T* from = source.at<T>(n, c * kWidth, y, x);
      float values[kWidth];
      if constexpr (kWidth == 8) {
        Octet<T>::load(from).unpack(values);
      } else {
        values[0] = *from;
      }
#pragma unroll
      for (int e = 0; e < kWidth; ++e) sums[e] = fmaf(weight, values[e], sums[e]);
    });
    T* to = target.at<T>(n, c * kWidth, row, column);
    if constexpr (kWidth == 8) {
      Octet<T>::pack(sums).store(to);
    } else {
      *to = sums[0];
    }
  }
}

}  // namespace

Offer general_resize(const Task& task, double bytes, const Device& device) {
  const bool octets = why_not_octets({task.source, task.target}).empty();
  const Dims& sizes = task.target.sizes;
  const Sizes s{sizes[0], sizes[1] / (octets ? 8 : 1), sizes[2], sizes[3],
                task.target.strides[1] == 1};
  const auto kernel = dispatch_floating(task.target.type, [&]<class T>(T) {
    return octets ? resize_image<T, 8> : resize_image<T, 1>;
  });
  const int64_t blocks = ceil_div(s.images * s.vectors * s.height * s.width, kThreads);
  const Launch how{.grid = static_cast<unsigned>(std::min<int64_t>(blocks, 1 << 24)),
                   .block = kThreads,
                   .early = true};
  return offer(kLaunchSeconds + bytes * (octets ? 2 : 8) / device.bytes_per_second,
               [=](const Arguments& args) {
                 launch(kernel, how, args.stream, {args, task.source}, {args, task.target}, s,
                        task.rows, task.columns);
               });
}

}  // namespace cortado::resize
