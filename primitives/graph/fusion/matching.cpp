#include "graph/fusion/matching.hpp"

#include "formula/canonical.hpp"

namespace cortado {

const Assignment* single_assignment(const Node* node) {
  const auto* pointwise = node == nullptr ? nullptr : node->as<Pointwise>();
  return pointwise != nullptr && pointwise->outputs.size() == 1 ? pointwise->outputs.data()
                                                                : nullptr;
}

bool same_type_and_sizes(const Tensor& a, const Tensor& b) {
  return a.type == b.type && a.sizes == b.sizes;
}

Tensor per_channel(const Tensor& view, const Tensor& image, int axis) {
  if (view.type != DataType::f32 || view.rank() != image.rank() || axis >= image.rank()) return {};
  const int64_t channels = image.sizes[axis];
  if (view.sizes[axis] != channels || view.count() != channels) return {};
  return *view.reshape({channels});
}

Node* find_channel_sum(const Program& program, const Tensor& image, const Expression& formula) {
  for (Node* reader : program.readers(image)) {
    const auto* reduce = reader->as<Reduce>();
    if (reduce != nullptr && reduce->reduction == Reduction::sum && per_channel(reduce->y, image) &&
        reduce->formula.same_as(canonical(formula))) {
      return reader;
    }
  }
  return nullptr;
}

Tensor channel_sum_target(const Node* reduce, int64_t channels, std::vector<Problem>& then,
                          int64_t first) {
  Tensor sums = Tensor::packed(DataType::f32, {channels});
  if (reduce == nullptr) return sums;
  const Reduce& old = *reduce->as<Reduce>();
  Tensor y = *old.y.reshape({old.y.count()});
  if (old.alpha == 1 && old.beta == 0 && y.is_packed() && y.count() == channels) return y;
  const Expression scaled = old.alpha * sums.slice(0, first, y.count());
  then.emplace_back(assign(y, old.beta == 0 ? scaled : scaled + old.beta * y));
  return sums;
}

Expression along(const Expression& formula, int axis, int rank) {
  return formula.substitute([&](const Tensor& vector) { return vector.along(axis, rank); });
}

}  // namespace cortado
