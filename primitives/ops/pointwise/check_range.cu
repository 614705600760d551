// CheckRange on the GPU. Blocks note the lowest failing index in the stream's counters, and the
// last to finish reports it.
#include "cuda/lines.cuh"
#include "ops/pointwise/engines.hpp"
#include "plan/streaming.hpp"

namespace cortado::pointwise {
namespace {

__global__ void check_range(Lines values, RangeRule rule, const int32_t* step, int32_t* status,
                            int64_t status_stride, unsigned* counters) {
  // Holds count - index, so that 0 means no failure and the largest is the first.
  auto* failure = reinterpret_cast<unsigned long long*>(counters + 2);
  const int64_t count = values.count * values.length;
  const auto value_at = [&](int64_t index) {
    const int64_t i = split_index(index, values.length);
    return Line(values, index)[i];
  };
  wait_for_previous_kernel();
  int64_t first = count;
  for_each_index(count, [&](int64_t index) {
    if (!rule.passes(value_at(index)) && index < first) first = index;
  });
  if (first < count) atomicMax(failure, static_cast<unsigned long long>(count - first));
  const bool finishes =
      gridDim.x == 1 ? __syncthreads_or(first < count) != 0 : is_last_block(counters, gridDim.x);
  if (!finishes || threadIdx.x != 0) return;
  first = count - static_cast<int64_t>(atomicExch(failure, 0ULL));
  if (first < count) rule.report(status, status_stride, *step, first, value_at(first));
}

void run(const CheckRange& p, const Arguments& args) {
  const Tensor values = with_an_axis(p.values);
  Launch how = covering(ceil_div(values.count(), 4));
  how.grid.x = std::min<unsigned>(how.grid.x, 8 * args.stream.device().processors);
  how.early = true;
  launch(check_range, how, args.stream, {args, values, values.rank() - 1}, RangeRule(p),
         args.data<int32_t>(p.step), args.data<int32_t>(p.status), p.status.strides[0],
         stream_counters(args.stream));
}

}  // namespace

Offer general_check_range(const CheckRange& p, const Device& device) {
  return offer_streaming(p, device, run, 0.3);
}

}  // namespace cortado::pointwise
