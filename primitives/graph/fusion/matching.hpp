// What rules use to recognise nodes, and to spell the problems that replace them.
#pragma once

#include "cortado/pointwise.hpp"
#include "graph/program.hpp"

namespace cortado {

// The node's assignment, if it is a Pointwise with one output. `node` may be null.
const Assignment* single_assignment(const Node* node);
// The tensor, if the expression is nothing else; otherwise an absent one.
inline const Tensor& leaf(const Expression& expression) { return expression.tensor(); }
bool same_type_and_sizes(const Tensor& a, const Tensor& b);
// The [C] vector behind an f32 view that broadcasts along every axis of `image` but `axis`;
// otherwise an absent tensor.
Tensor per_channel(const Tensor& view, const Tensor& image, int axis = 1);

// A reader of `image` that is a Reduce of `formula` to one sum a channel, or null.
Node* find_channel_sum(const Program& program, const Tensor& image, const Expression& formula);
// Where a fused kernel should write the sums that this Reduce made. If that cannot be the Reduce's
// own output, because it scales or blends, a problem that finishes the job is added to `then`.
// So too if the Reduce has only some of the channels, from `first` on.
Tensor channel_sum_target(const Node* reduce, int64_t channels, std::vector<Problem>& then,
                          int64_t first = 0);

// Of any step of batch norm, by channel. cpu_batch_norm.cpp rounds in the same order.
template <class Norm>
Expression inverse_deviation(const Norm& norm) {
  return formula::rsqrt(norm.variance + norm.epsilon);
}
template <class Norm>
Expression gain(const Norm& norm) {
  return norm.scale ? inverse_deviation(norm) * norm.scale : inverse_deviation(norm);
}
// Tensor::along() for each tensor of a formula.
Expression along(const Expression& formula, int axis, int rank);

}  // namespace cortado
