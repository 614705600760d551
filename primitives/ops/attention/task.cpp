#include "ops/attention/task.hpp"

#include <algorithm>
#include <cmath>

namespace cortado::attention {

double Task::flops() const {
  const double queries = q.sizes[2], keys = k.sizes[2], shorter = std::min(queries, keys);
  double scores = queries * keys;
  if (settings.causal != Causal::none) {
    scores = shorter * ((settings.causal == Causal::top_left ? queries : keys) - (shorter - 1) / 2);
  }
  const double depth = backward() ? 3 * q.sizes[3] + 2 * v.sizes[3] : q.sizes[3] + v.sizes[3];
  return 2 * scores * depth * q.sizes[0] * q.sizes[1];
}

double Task::bytes() const {
  double total = 0;
  for (const Tensor* tensor : {&q, &k, &v, &y, &dy, &dq, &dk, &dv, &settings.mask}) {
    if (*tensor) total += static_cast<double>(tensor->count()) * size_of(tensor->type);
  }
  return total;
}

View::View(const Tensor& tensor, const Arguments& args)
    : data(args.data(tensor)), type(tensor.type) {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    strides[axis] = tensor.sizes[axis] == 1 ? 0 : tensor.strides[axis];
  }
}

Operands::Operands(const Task& task, const Arguments& args)
    : batch(task.q.sizes[0]),
      heads(task.q.sizes[1]),
      key_heads(task.k.sizes[1]),
      queries(task.q.sizes[2]),
      keys(task.k.sizes[2]),
      head_size(task.q.sizes[3]),
      value_size(task.v.sizes[3]),
      group(heads / key_heads),
      scale(task.settings.scale != 0 ? task.settings.scale : 1 / std::sqrt(head_size)),
      causal(task.settings.causal),
      dropout(task.settings.dropout),
      kept_scale(1 / (1 - dropout)),
      dropout_threshold(Dropout::threshold_of(dropout)),
      salt(task.settings.salt),
      random_key(args.data<uint32_t>(task.settings.random_key)),
      q(task.q, args),
      k(task.k, args),
      v(task.v, args),
      y(task.y, args),
      log_sums(task.log_sums, args),
      dy(task.dy, args),
      dq(task.dq, args),
      dk(task.dk, args),
      dv(task.dv, args),
      mask(task.settings.mask, args),
      query_lengths(task.settings.query_lengths, args),
      key_lengths(task.settings.key_lengths, args) {}

}  // namespace cortado::attention
