#include <algorithm>
#include <vector>

#include "ops/conv/im2col/lowering.hpp"
#include "runtime/parallel.hpp"

namespace cortado::conv {
namespace {

// Calls run(output pixel, d, h, w, count) for each line of outputs at which the tap is inside the
// image. It starts there at the input pixel (d, h, w), and moves on by the stride.
template <class Run>
void for_each_run(const Lowering& lowering, int64_t tap, Run run) {
  const ConvShape& s = lowering.shape;
  const int64_t shift[] = {lowering.shift(0, tap), lowering.shift(1, tap), lowering.shift(2, tap)};
  const auto outputs_before = [&](int axis, int64_t pixel) {
    return std::min(ceil_div(std::max<int64_t>(pixel - shift[axis], 0), s.stride[axis]),
                    s.output[axis]);
  };
  const int64_t first = outputs_before(2, 0);
  const int64_t count = outputs_before(2, s.input[2]) - first;
  const int64_t end_d = outputs_before(0, s.input[0]);
  const int64_t end_h = outputs_before(1, s.input[1]);
  for (int64_t d = outputs_before(0, 0); d < end_d; ++d) {
    for (int64_t h = outputs_before(1, 0); h < end_h; ++h) {
      run((d * s.output[1] + h) * s.output[2] + first, d * s.stride[0] + shift[0],
          h * s.stride[1] + shift[1], first * s.stride[2] + shift[2], count);
    }
  }
}

template <class Word>
void copy_columns(const Lowering& lowering, const Word* x, Word* columns) {
  const ConvShape& s = lowering.shape;
  const int64_t* strides = lowering.x.spatial;
  const int64_t step = s.stride[2] * strides[2];
  const int64_t grain = ceil_div(1 << 14, s.output_pixels());
  parallel_for(s.group_c() * s.taps(), grain, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      const int64_t plane = lowering.plane(lowering.x, row / s.taps());
      Word* to = columns + lowering.row_start(row % s.taps(), row / s.taps());
      std::fill_n(to, s.output_pixels(), 0);
      for_each_run(lowering, row % s.taps(),
                   [&](int64_t output, int64_t d, int64_t h, int64_t w, int64_t count) {
                     const int64_t start = plane + d * strides[0] + h * strides[1] + w * strides[2];
                     for (int64_t i = 0; i < count; ++i) to[output + i] = x[start + i * step];
                   });
    }
  });
}

// Blends one channel's sums into dx, a line at a time.
void store_plane(const Lowering& lowering, const ConvOperands& o, int64_t channel, float* sums) {
  const ConvShape& s = lowering.shape;
  const int64_t width = s.input[2];
  const float bias =
      o.bias != nullptr ? o.bias[(lowering.first_channel + channel) * o.bias_stride] : 0;
  std::vector<float> other(width);
  for (int64_t line = 0; line < s.input[0] * s.input[1]; ++line, sums += width) {
    const auto start = [&](const void* data, const ConvStrides& strides) {
      return element_at(o.type, data,
                        lowering.plane(strides, channel) + line / s.input[1] * strides.spatial[0] +
                            line % s.input[1] * strides.spatial[1]);
    };
    const auto add = [&](float scale, const void* data, const ConvStrides& strides) {
      to_floats(o.type, start(data, strides), strides.spatial[2], other.data(), width);
      for (int64_t i = 0; i < width; ++i) sums[i] += scale * other[i];
    };
    for (int64_t i = 0; i < width; ++i) sums[i] = o.alpha * sums[i] + bias;
    if (o.beta != 0) add(o.beta, o.target, lowering.x);
    if (o.addend != nullptr) add(1, o.addend, lowering.addend);
    from_floats(o.type, sums, start(o.target, lowering.x), lowering.x.spatial[2], width);
  }
}

}  // namespace

void cpu_im2col(const Lowering& lowering, const ConvOperands& operands, void* columns,
                const Stream& /*stream*/) {
  if (operands.type == DataType::f32) {
    copy_columns(lowering, static_cast<const float*>(operands.source),
                 static_cast<float*>(columns));
  } else {
    copy_columns(lowering, static_cast<const uint16_t*>(operands.source),
                 static_cast<uint16_t*>(columns));
  }
}

void cpu_col2im(const Lowering& lowering, const ConvOperands& operands, void* columns,
                const Stream& /*stream*/) {
  const ConvShape& s = lowering.shape;
  const int64_t grain = ceil_div(1 << 14, s.output_pixels() * s.taps());
  parallel_for(s.group_c(), grain, [&](int64_t first, int64_t end) {
    std::vector<float> sums;
    for (int64_t channel = first; channel < end; ++channel) {
      sums.assign(s.input_pixels(), 0);
      for (int64_t tap = 0; tap < s.taps(); ++tap) {
        const float* from = static_cast<const float*>(columns) + lowering.row_start(tap, channel);
        for_each_run(lowering, tap,
                     [&](int64_t output, int64_t d, int64_t h, int64_t w, int64_t count) {
                       const int64_t start = (d * s.input[1] + h) * s.input[2] + w;
                       for (int64_t i = 0; i < count; ++i) {
                         sums[start + i * s.stride[2]] += from[output + i];
                       }
                     });
      }
      store_plane(lowering, operands, channel, sums.data());
    }
  });
}

}  // namespace cortado::conv
