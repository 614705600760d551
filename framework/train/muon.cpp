#include "framework/train/muon.hpp"

#include <algorithm>
#include <cmath>

#include "cortado/matmul.hpp"

namespace cortado::framework {
namespace {

using formula::select;

constexpr double kLeastNorm = 1e-7;

// A batch of matrices, and a number that they are yet to be multiplied by.
struct Scaled {
  Tensor matrices;
  double factor = 1;
};

// A Newton-Schulz step is X <- a X + (b A + c A A) X, with A = X X^T. It brings each singular value
// of at most 1 towards 1. With X = s Y it is three products that need no pass between them:
//   G = (b / a) s^2 Y Y^T,   H = G + (c a / b^2) G G,   Y <- Y + H Y,   s <- a s
// For a tall matrix, the same from the right is cheaper.
Scaled orthogonalized(Graph& graph, Tensor y, int steps, Math math) {
  constexpr double kA = 3.4445, kB = -4.7750, kC = 2.0315;
  const bool wide = y.sizes[1] <= y.sizes[2];
  const auto multiply = [&](const Tensor& a, const Tensor& b, double alpha, const Tensor& addend) {
    Tensor c = Tensor::packed(a.type, {a.sizes[0], a.sizes[1], b.sizes[2]});
    graph.add(Matmul{.a = a,
                     .b = b,
                     .c = c,
                     .math = math,
                     .alpha = static_cast<float>(alpha),
                     .addend = addend});
    return c;
  };
  double s = 1;
  for (int step = 0; step < steps; ++step, s *= kA) {
    const Tensor turned = y.transpose(1, 2);
    const Tensor g = multiply(wide ? y : turned, wide ? turned : y, kB / kA * s * s, {});
    const Tensor h = multiply(g, g, kC * kA / (kB * kB), g);
    y = multiply(wide ? h : y, wide ? y : h, 1, y);
  }
  return {y, s};
}

double step_scale(const std::string& scaling, double rows, double columns) {
  if (scaling == "adamw") return 0.2 * std::sqrt(std::max(rows, columns));
  return scaling == "aspect" ? std::sqrt(std::max(1.0, rows / columns)) : 1;
}

// A filter is a row for each output, in any order.
Dims matrix_sizes(const ParameterRecord& record) {
  return {1, record.value.sizes[0], record.value.count() / record.value.sizes[0]};
}

// Matrices that share their products. Zeros pad the smaller ones, which changes no singular value.
struct MatrixBatch {
  Dims sizes;
  std::vector<const ParameterRecord*> records;
  bool padded = false;
};

// A matrix is padded if that takes less time than launches of its own would.
std::vector<MatrixBatch> in_batches(std::vector<const ParameterRecord*> records,
                                    const Device& device) {
  const double flops_of_a_launch = device.is_cuda() ? 5e8 : 1e5;
  std::ranges::stable_sort(records, std::greater(),
                           [](const ParameterRecord* record) { return record->value.count(); });
  std::vector<MatrixBatch> batches;
  for (const ParameterRecord* record : records) {
    const Dims own = matrix_sizes(*record);
    const auto holds = [&](const MatrixBatch& batch) {
      const int64_t rows = batch.sizes[1], columns = batch.sizes[2];
      const bool cheap = 2.0 * rows * columns * std::min(rows, columns) < flops_of_a_launch;
      return batch.sizes == own || (cheap && own[1] <= rows && own[2] <= columns);
    };
    auto batch = std::ranges::find_if(batches, holds);
    if (batch == batches.end()) batch = batches.insert(batch, {.sizes = own});
    batch->records.push_back(record);
    batch->padded |= batch->sizes != own;
  }
  return batches;
}

Expression norm_of(Graph& graph, const Tensor& x) {
  const Tensor squares = Tensor::packed(DataType::f32, {1});
  graph.add(Reduce{.y = squares, .formula = x * x});
  return formula::max(formula::sqrt(squares), kLeastNorm);
}

}  // namespace

Expression rests(int64_t learning_steps, const Update& common) {
  if (learning_steps == 0) return common.skip;
  return select(common.step >= static_cast<double>(learning_steps), 1, common.skip);
}

void record_muon(Graph& graph, const RunContext& context, const proto::MuonParameter& settings,
                 const Update& common, const std::vector<const ParameterRecord*>& records) {
  const auto matrix = [](const Tensor& flat, const ParameterRecord& record) {
    return *flat.slice(0, record.value.offset, record.value.count()).reshape(matrix_sizes(record));
  };
  const auto place = [](const Tensor& batch, int64_t i, const Dims& sizes) {
    return batch.slice(0, i, 1).slice(1, 0, sizes[1]).slice(2, 0, sizes[2]);
  };
  // Y shrinks at each step, which fp16 has no range for.
  const DataType type = context.type() == DataType::bf16 ? DataType::bf16 : DataType::f32;
  for (const auto& [largest, same, padded] : in_batches(records, context.options().device)) {
    const Tensor batch = Tensor::packed(type, {std::ssize(same), largest[1], largest[2]});
    if (padded) graph.add(assign(batch, 0));
    for (int64_t i = 0; i < std::ssize(same); ++i) {
      const Tensor history = matrix(common.history, *same[i]),
                   ahead = Tensor::packed(DataType::f32, history.sizes);
      Expression gradient = matrix(common.gradients, *same[i]);
      if (common.gradient_scale) gradient = gradient * common.gradient_scale;
      const Expression next = settings.momentum() * history + gradient;
      graph.add(
          Pointwise{{{ahead, gradient + settings.momentum() * next},
                     {history, select(rests(same[i]->learning_steps, common), history, next)}}});
      graph.add(assign(place(batch, i, ahead.sizes), ahead / norm_of(graph, ahead)));
    }
    const Scaled steps =
        orthogonalized(graph, batch, static_cast<int>(settings.steps()), context.math());
    for (int64_t i = 0; i < std::ssize(same); ++i) {
      const ParameterRecord& record = *same[i];
      const Tensor weights = matrix(common.weights, record);
      const Dims& shape = weights.sizes;
      const double scale = steps.factor * step_scale(settings.scaling(), shape[1], shape[2]);
      Expression w = weights;
      if (settings.normalize_weights()) w = w * (std::sqrt(shape[1]) / norm_of(graph, weights));
      const Expression penalty =
          common.decay * record.decay_mult.value_or(1) * (common.l1 ? (w > 0) - (w < 0) : w);
      const Expression fall = common.rate * record.rate_mult.value_or(1) *
                              (scale * place(steps.matrices, i, shape) + penalty);
      Pointwise update =
          assign(weights, select(rests(record.learning_steps, common), weights, w - fall));
      if (common.rounded)
        update.outputs.push_back({matrix(common.rounded, record), update.outputs[0].formula});
      graph.add(update);
    }
  }
}

}  // namespace cortado::framework
