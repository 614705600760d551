// Pooling of any rank, type and strides on the GPU: a thread an output element. The backward pass
// gathers from the windows that hold its element, so it needs no atomics.
#include "cuda/lines.cuh"
#include "ops/pool/engines.hpp"
#include "ops/pool/windows.hpp"
#include "plan/streaming.hpp"

namespace cortado::pool {
namespace {

__global__ void pool_forward_general(Windows windows, Lines x, Lines y, Lines indices) {
  for_each_element(y, [&](int64_t pixel, int64_t c) {
    const Point o = windows.output_point(pixel);
    float result = 0;
    int32_t winner = 0;
    bool empty = true;
    windows.for_each_input(o, [&](int64_t source, int32_t position) {
      const float value = Line(x, source)[c];
      if (windows.mode != PoolMode::max) {
        result += value;
      } else if (empty || beats(value, result)) {
        result = value;
        winner = position;
      }
      empty = false;
    });
    Line(y, pixel).set(c, windows.mode == PoolMode::max ? result : result / windows.divisor(o));
    if (!indices) return;
    const Line stored(indices, pixel);
    if (indices.type == DataType::u8) {
      stored.as<uint8_t>(c) = static_cast<uint8_t>(winner);
    } else {
      stored.as<int32_t>(c) = winner;
    }
  });
}

__global__ void pool_backward_general(Windows windows, Lines dy, Lines indices, Lines dx) {
  for_each_element(dx, [&](int64_t pixel, int64_t c) {
    const Point i = windows.input_point(pixel);
    float sum = 0;
    windows.for_each_output(i, [&](int64_t source, const Point& o) {
      const float value = Line(dy, source)[c];
      if (indices) {
        const Line stored(indices, source);
        const int32_t winner =
            indices.type == DataType::u8 ? stored.as<uint8_t>(c) : stored.as<int32_t>(c);
        if (winner == windows.position(i, o)) sum += value;
      } else {
        sum += value / windows.divisor(o);
      }
    });
    Line(dx, pixel).set(c, sum);
  });
}

void run_forward(const PoolForward& p, const Arguments& args) {
  launch(pool_forward_general, covering(p.y.count()), args.stream,
         {p.x.sizes, p.y.sizes, p.geometry}, {args, p.x, 1}, {args, p.y, 1}, {args, p.indices, 1});
}

void run_backward(const PoolBackward& p, const Arguments& args) {
  launch(pool_backward_general, covering(p.dx.count()), args.stream,
         {p.dx.sizes, p.dy.sizes, p.geometry}, {args, p.dy, 1}, {args, p.indices, 1},
         {args, p.dx, 1});
}

}  // namespace

Offer general_forward(const PoolForward& p, const Device& device) {
  return offer_streaming(p, device, run_forward, 0.06);
}

Offer general_backward(const PoolBackward& p, const Device& device) {
  return offer_streaming(p, device, run_backward, 0.02);
}

}  // namespace cortado::pool
