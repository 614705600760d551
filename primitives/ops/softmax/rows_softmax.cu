// Softmax along long rows of consecutive values. A warp or a block copies a row to shared memory
// and passes over it there, eight values at a time. A row too long for that is read again from L2.
#include "cuda/lines.cuh"
#include "cuda/sm80/warp.cuh"
#include "ops/softmax/engines.hpp"

namespace cortado::softmax {
namespace {

constexpr int64_t kShortestRow = 128;

// A packed tensor's type and address.
struct Flat {
  DataType type;
  void* data;

  Flat(const Arguments& arguments, const Tensor& tensor)
      : type(tensor.type), data(arguments.data(tensor)) {}

  CORTADO_DEVICE int element_bytes() const { return type == DataType::f32 ? 4 : 2; }
  template <class F>
  CORTADO_DEVICE void as_typed(const F& visit) const {
    if (type == DataType::bf16) return visit(static_cast<bf16*>(data));
    if (type == DataType::f16) return visit(static_cast<f16*>(data));
    visit(static_cast<float*>(data));
  }
  CORTADO_DEVICE void store(int64_t at, const float (&values)[1]) const {
    store_from_float(type, data, at, values[0]);
  }
  CORTADO_DEVICE void store(int64_t at, const float (&values)[8]) const {
    as_typed([&]<class T>(T* to) { Octet<T>::pack(values).store(to + at); });
  }
};

// An input whose whole octets may have a copy in shared memory.
struct Input {
  Flat tensor, octets;

  CORTADO_DEVICE void load(int64_t at, float (&values)[1]) const {
    values[0] = load_as_float(tensor.type, tensor.data, at);
  }
  CORTADO_DEVICE void load(int64_t at, float (&values)[8]) const {
    octets.as_typed([&]<class T>(T* from) { Octet<T>::load(from + at).unpack(values); });
  }
};

struct Rows {
  int64_t count;
  int length, team_size;
  int staged_bytes;  // of shared memory for each team, or 0
};

// A team's row. It need not start or end at a multiple of 8 elements, so it has loose ends.
struct Row {
  Team team;
  int64_t start, end, first_octet, octets_end;
  std::byte* free_shared;

  CORTADO_DEVICE explicit Row(const Rows& rows)
      : team(rows.count, rows.team_size),
        start(team.line * rows.length),
        end(start + rows.length),
        first_octet(round_up(start, 8)),
        octets_end(end / 8 * 8),
        free_shared(rows.staged_bytes == 0 ? nullptr
                                           : warp::dynamic_shared_memory() +
                                                 threadIdx.x / team.size * rows.staged_bytes) {
    wait_for_previous_kernel();
  }

  // Starts the copy, if there is room.
  CORTADO_DEVICE Input stage(const Flat& tensor) {
    Input input{tensor, tensor};
    if (free_shared == nullptr) return input;
    const int64_t skipped = first_octet * tensor.element_bytes();
    const int bytes = static_cast<int>(octets_end - first_octet) * tensor.element_bytes();
    const std::byte* from = static_cast<const std::byte*>(tensor.data) + skipped;
    for (int i = team.member * 16; i < bytes; i += team.size * 16) {
      warp::copy_async<16>(free_shared + i, from + i, true);
    }
    input.octets.data = free_shared - skipped;
    free_shared += bytes;
    return input;
  }
  CORTADO_DEVICE void wait_for_copies() const {
    warp::commit_copies();
    warp::wait_for_copies<0>();
    __syncthreads();
  }

  // Calls visit(index, scratch) for this thread's share, where scratch is 8 floats or 1.
  template <class F>
  CORTADO_DEVICE void share(const F& visit) const {
    if (!team.active) return;
    float one[1], eight[8];
    const int64_t loose = team.member < 8 ? start + team.member : octets_end + team.member - 8;
    if (loose < (team.member < 8 ? first_octet : end)) visit(loose, one);
#pragma unroll 2
    for (int64_t at = first_octet + team.member * 8; at < octets_end; at += team.size * 8) {
      visit(at, eight);
    }
  }
};

__global__ void softmax_rows_forward(Rows rows, Flat xs, Flat y, bool log) {
  Row row(rows);
  const Input x = row.stage(xs);
  row.wait_for_copies();
  float peak = -INFINITY;
  row.share([&](int64_t at, auto& values) {
    x.load(at, values);
    for (const float value : values) peak = fmaxf(peak, value);
  });
  peak = row.team.reduce(peak, [](float a, float b) { return fmaxf(a, b); });
  if (peak == -INFINITY) peak = 0;
  float sum = 0;
  row.share([&](int64_t at, auto& values) {
    x.load(at, values);
    for (const float value : values) sum += __expf(value - peak);
  });
  sum = row.team.sum(sum);
  if (sum == 0) sum = 1;  // all are -inf
  const float log_sum = logf(sum), share = 1 / sum;
  row.share([&](int64_t at, auto& values) {
    x.load(at, values);
    if (log) {
      for (float& value : values) value = value - peak - log_sum;
    } else {
      for (float& value : values) value = __expf(value - peak) * share;
    }
    y.store(at, values);
  });
}

__global__ void softmax_rows_backward(Rows rows, Flat ys, Flat dys, Flat dx, bool log) {
  Row row(rows);
  const Input y = row.stage(ys), dy = row.stage(dys);
  row.wait_for_copies();
  float sum = 0;
  row.share([&]<int kCount>(int64_t at, float(&gradients)[kCount]) {
    float outputs[kCount];
    y.load(at, outputs);
    dy.load(at, gradients);
    for (int i = 0; i < kCount; ++i) sum += gradients[i] * (log ? 1 : outputs[i]);
  });
  sum = row.team.sum(sum);
  row.share([&]<int kCount>(int64_t at, float(&gradients)[kCount]) {
    float outputs[kCount];
    y.load(at, outputs);
    dy.load(at, gradients);
    for (int i = 0; i < kCount; ++i) {
      gradients[i] =
          log ? gradients[i] - __expf(outputs[i]) * sum : outputs[i] * (gradients[i] - sum);
    }
    dx.store(at, gradients);
  });
}

// The last tensor is the output.
template <class Function, class P, class... Tensors>
Offer offer_rows(Function kernel, const P& p, const Device& device, const Tensors&... tensors) {
  const Tensor all[] = {tensors...};
  const Lines lines(all[0], p.axis);
  if (lines.length < kShortestRow || lines.length > INT32_MAX / 8) {
    return decline("the rows are too short or too long");
  }
  size_t bytes = 0;
  for (const Tensor& tensor : all) {
    const Lines own(tensor, p.axis);
    if (!own.is_matrix() || own.pitch() != own.length || tensor.alignment() < 16) {
      return decline(to_string(tensor) + " is not aligned rows with no gaps");
    }
    if (&tensor != std::end(all) - 1) bytes += lines.length / 8 * 8 * size_of(tensor.type);
  }
  const int team_size = bytes <= 4096 ? kWarpSize : kBlockThreads;
  const size_t block_bytes = bytes * (kBlockThreads / team_size);
  const bool fits = block_bytes + 1024 <= device.shared_bytes;
  const Rows rows{lines.count, static_cast<int>(lines.length), team_size,
                  fits ? static_cast<int>(bytes) : 0};
  Launch how = Team::launch_for(lines.count, team_size);
  how.shared_bytes = fits ? block_bytes : 0;
  return offer(streaming_seconds(p, device, fits ? 0.8 : 0.5), [=](const Arguments& args) {
    launch(kernel, how, args.stream, rows, Flat(args, tensors)..., p.log);
  });
}

}  // namespace

Offer rows_forward(const SoftmaxForward& p, const Device& device) {
  return offer_rows(softmax_rows_forward, p, device, p.x, p.y);
}

Offer rows_backward(const SoftmaxBackward& p, const Device& device) {
  return offer_rows(softmax_rows_backward, p, device, p.y, p.dy, p.dx);
}

}  // namespace cortado::softmax
