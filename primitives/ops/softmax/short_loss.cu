// Cross-entropy over a few classes at many positions, as in segmentation. A block moves 256 whole
// lines through shared memory, so that its accesses are consecutive, and a thread takes one line.
#include "cuda/kernel.cuh"
#include "ops/common/lines.hpp"
#include "ops/softmax/engines.hpp"
#include "plan/streaming.hpp"

namespace cortado::softmax {
namespace {

constexpr int kBlockLines = 256;
constexpr int kMostClasses = 40;

struct ShortLoss {
  const void* x;
  const float* labels;
  float* losses;  // forward
  void* dx;       // backward, as are the next two
  const float* dloss;
  float alpha;
  int64_t lines;
  Divisor classes;
  bool aligned;  // x and dx, to 16 bytes
  Target target;
};

template <class T>
__global__ void __launch_bounds__(kBlockLines) short_cross_entropy(const ShortLoss p) {
  extern __shared__ float staged_scores[];
  const uint32_t classes = p.classes.value, pitch = classes | 1;  // odd, for the banks
  const int64_t first = int64_t{blockIdx.x} * kBlockLines;
  const auto lines = static_cast<uint32_t>(min(p.lines - first, int64_t{kBlockLines}));
  const auto staged = [&](uint32_t i) -> float& {
    const uint32_t column = p.classes.split(i);
    return staged_scores[i * pitch + column];
  };
  wait_for_previous_kernel();
  const int64_t label = threadIdx.x < lines ? p.target.class_of(p.labels[first + threadIdx.x]) : -1;
  // Whole octets move at once, and the rest one by one.
  const uint32_t count = lines * classes, in_octets = p.aligned ? count / 8 * 8 : 0;
  const auto each_of_octet = [&](uint32_t i, auto f) {
    uint32_t column = p.classes.split(i), at = i * pitch + column;
#pragma unroll
    for (int k = 0; k < 8; ++k, ++at) {
      f(k, staged_scores[at]);
      if (++column == classes) column = 0, at += pitch - classes;
    }
  };
  const T* scores = static_cast<const T*>(p.x) + first * classes;
  for (uint32_t i = threadIdx.x * 8; i < in_octets; i += kBlockLines * 8) {
    float values[8];
    Octet<T>::load(scores + i).unpack(values);
    each_of_octet(i, [&](int k, float& slot) { slot = values[k]; });
  }
#pragma unroll 8
  for (uint32_t i = in_octets + threadIdx.x; i < count; i += kBlockLines) staged(i) = scores[i];
  __syncthreads();

  if (threadIdx.x < lines) {
    float* x = staged_scores + threadIdx.x * pitch;
    float peak = -INFINITY, sum = 0;
    for (uint32_t i = 0; i < classes; ++i) peak = fmaxf(peak, x[i]);
    if (peak == -INFINITY) peak = 0;
    for (uint32_t i = 0; i < classes; ++i) {
      const float power = expf(x[i] - peak);
      sum += power;
      if (p.dx != nullptr) x[i] = power;
    }
    if (sum == 0) sum = 1;  // only if all are -inf
    if (p.dx == nullptr) {
      const float log_sum = logf(sum);
      float loss = 0;
      for (uint32_t i = 0; p.target.spread != 0 && i < classes; ++i)
        loss += surprise(x[i] - peak - log_sum);
      p.losses[first + threadIdx.x] =
          label < 0 ? 0
                    : p.target.spread * loss + p.target.hit * surprise(x[label] - peak - log_sum);
    } else {
      const float weight = p.alpha * (p.dloss != nullptr ? *p.dloss : 1), share = 1 / sum;
      for (uint32_t i = 0; i < classes; ++i) {
        const float error = x[i] * share - p.target.spread - (i == label ? p.target.hit : 0);
        x[i] = label < 0 ? 0 : weight * error;
      }
    }
  }
  if (p.dx == nullptr) return;
  __syncthreads();
  T* dx = static_cast<T*>(p.dx) + first * classes;
  for (uint32_t i = threadIdx.x * 8; i < in_octets; i += kBlockLines * 8) {
    float values[8];
    each_of_octet(i, [&](int k, float slot) { values[k] = slot; });
    Octet<T>::pack(values).store(dx + i);
  }
  for (uint32_t i = in_octets + threadIdx.x; i < count; i += kBlockLines) dx[i] = staged(i);
}

template <class P, class Complete>
Offer offer_short(const P& p, const Tensor& output, const Device& device, Complete complete) {
  const Lines lines(p.x, p.settings.axis);
  if (lines.length == 0 || lines.length > kMostClasses || lines.count < 16 * kBlockLines ||
      lines.count / kBlockLines >= INT32_MAX) {
    return decline("it takes thousands of lines of up to " + std::to_string(kMostClasses) +
                   " classes");
  }
  for (const Tensor& tensor : std::vector<Tensor>{p.x, p.labels, output}) {
    const Lines each(tensor, p.settings.axis);
    if (!each.is_matrix() || each.pitch() != each.length)
      return decline("the lines must lie one after another");
  }
  const auto kernel =
      dispatch_floating(p.x.type, []<class T>(T) { return &short_cross_entropy<T>; });
  const Launch how{static_cast<unsigned>(ceil_div(lines.count, kBlockLines)), kBlockLines,
                   kBlockLines * (lines.length | 1) * sizeof(float), true};
  return offer(streaming_seconds(p, device, 0.6), [=](const Arguments& args) {
    ShortLoss loss{.x = args.data(p.x),
                   .labels = args.data<float>(p.labels),
                   .lines = lines.count,
                   .classes = Divisor(lines.length),
                   .aligned = std::min(p.x.alignment(), output.alignment()) >= 16,
                   .target = {p.settings, lines.length}};
    complete(loss, args);
    launch(kernel, how, args.stream, loss);
  });
}

}  // namespace

Offer short_loss_forward(const CrossEntropyForward& p, const Device& device) {
  return offer_short(p, p.losses, device, [p](ShortLoss& loss, const Arguments& args) {
    loss.losses = args.data<float>(p.losses);
  });
}

Offer short_loss_backward(const CrossEntropyBackward& p, const Device& device) {
  if (p.dx.type != p.x.type) return decline("dx must have the type of x");
  return offer_short(p, p.dx, device, [p](ShortLoss& loss, const Arguments& args) {
    loss.dx = args.data(p.dx);
    loss.dloss = args.data<float>(p.dloss);
    loss.alpha = p.alpha;
  });
}

}  // namespace cortado::softmax
