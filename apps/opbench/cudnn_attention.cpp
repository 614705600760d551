// Attention in cuDNN's graph API. It is spelled out as matrix products, reductions and pointwise
// steps, in the arrangement that cuDNN recognises and runs as its fused kernels.
#include <cfloat>
#include <cmath>
#include <list>

#include "opbench/cudnn_backend.hpp"
#include "ops/attention/task.hpp"

namespace cortado::opbench {
namespace {

struct Value {
  Descriptor descriptor;
  Dims sizes;
};

// Each step writes to `result` if it is given, and otherwise to a new virtual f32 tensor.
class Builder {
 public:
  using Result = std::optional<Value>;

  explicit Builder(Device device) : device_(std::move(device)) {}

  Value operand(const Tensor& tensor) {
    operands_[next_id_] = tensor;
    return describe(tensor, cudnn_type(tensor.type));
  }
  Value constant(float value) {
    fixed_[next_id_] = &constants_.emplace_back(value);
    return describe(Tensor::packed(DataType::f32, {1, 1, 1, 1}), CUDNN_DATA_FLOAT,
                    CUDNN_ATTR_TENSOR_IS_BY_VALUE);
  }
  // An f32 tensor that cuDNN wants the caller to provide.
  Value scratch(const Dims& sizes) {
    const Tensor tensor = Tensor::packed(DataType::f32, sizes);
    fixed_[next_id_] = scratch_.emplace_back(device_, tensor.bytes()).data();
    return describe(tensor, CUDNN_DATA_FLOAT);
  }
  Value temporary(const Dims& sizes, cudnnDataType_t type = CUDNN_DATA_FLOAT) {
    return describe(Tensor::packed(DataType::f32, sizes), type, CUDNN_ATTR_TENSOR_IS_VIRTUAL);
  }

  Value matmul(const Value& a, const Value& b, const Result& result = {}) {
    Value c = result ? *result : temporary({a.sizes[0], a.sizes[1], a.sizes[2], b.sizes[3]});
    add(Descriptor(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor)
            .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor)
            .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, c.descriptor)
            .set(CUDNN_ATTR_OPERATION_MATMUL_DESC,
                 Descriptor(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
                     .set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
                     .finish("describing a product")));
    return c;
  }

  Value pointwise(cudnnPointwiseMode_t mode, const std::vector<Value>& inputs,
                  const Result& result = {}, int64_t axis = -1) {
    Value y = result ? *result : temporary(inputs[0].sizes);
    Descriptor how(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    how.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
        .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE,
             mode == CUDNN_POINTWISE_CMP_GE ? CUDNN_DATA_BOOLEAN : CUDNN_DATA_FLOAT);
    if (axis >= 0) how.set(CUDNN_ATTR_POINTWISE_AXIS, Dims{axis});
    Descriptor step(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    step.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, how.finish("describing a formula"))
        .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y.descriptor);
    constexpr Descriptor::Name kInputs[] = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                            CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
    for (size_t i = 0; i < inputs.size(); ++i) step.set(kInputs[i], inputs[i].descriptor);
    add(step);
    return y;
  }

  Value reduce_rows(cudnnReduceTensorOp_t how, const Value& x) {
    Value y = temporary({x.sizes[0], x.sizes[1], x.sizes[2], 1});
    add(Descriptor(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.descriptor)
            .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, y.descriptor)
            .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC,
                 Descriptor(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
                     .set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, how)
                     .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
                     .finish("describing a reduction")));
    return y;
  }

  // x's elements, seen with the sizes, strides and type of `view`.
  Value reshape(const Value& x, const Tensor& view) {
    Value y = describe(view, cudnn_type(view.type), CUDNN_ATTR_TENSOR_IS_VIRTUAL);
    add(Descriptor(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.descriptor)
            .set(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, y.descriptor));
    return y;
  }

  PeerGraph graph() const {
    return {operations_, [this](const Bindings& bindings) {
              std::map<int64_t, void*> addresses = fixed_;
              for (const auto& [id, tensor] : operands_) addresses[id] = bindings[tensor];
              return addresses;
            }};
  }

  size_t scratch_bytes() const {
    size_t bytes = 0;
    for (const Buffer& buffer : scratch_) bytes += buffer.size();
    return bytes;
  }

 private:
  Value describe(const Tensor& tensor, cudnnDataType_t type,
                 std::optional<Descriptor::Name> flag = {}) {
    Descriptor descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    descriptor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, tensor.sizes)
        .set(CUDNN_ATTR_TENSOR_STRIDES, tensor.strides)
        .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Dims{next_id_++})
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Dims{tensor.alignment()});
    if (flag) descriptor.set(*flag, CUDNN_TYPE_BOOLEAN, int64_t{1});
    return {descriptor.finish("describing a tensor"), tensor.sizes};
  }
  void add(const Descriptor& step) { operations_.push_back(step.finish("describing a step")); }

  Device device_;
  int64_t next_id_ = 1;
  std::vector<Descriptor> operations_;
  std::map<int64_t, Tensor> operands_;
  std::map<int64_t, void*> fixed_;
  std::list<float> constants_;
  std::vector<Buffer> scratch_;
};

Value hide_later_keys(Builder& g, const Value& scores) {
  const auto index = [&](int64_t axis) {
    return g.pointwise(CUDNN_POINTWISE_GEN_INDEX, {scores},
                       g.temporary(scores.sizes, CUDNN_DATA_INT32), axis);
  };
  const Value seen = g.pointwise(CUDNN_POINTWISE_CMP_GE, {index(2), index(3)},
                                 g.temporary(scores.sizes, CUDNN_DATA_BOOLEAN));
  return g.pointwise(CUDNN_POINTWISE_BINARY_SELECT, {scores, g.constant(-FLT_MAX), seen});
}

Tensor as_column(Tensor log_sums) {
  log_sums.sizes.push_back(1);
  log_sums.strides.push_back(1);
  return log_sums;
}

void describe_forward(Builder& g, const attention::Task& p, const Value& scale) {
  const Value products = g.matmul(g.operand(p.q), g.operand(p.k.transpose(2, 3)));
  Value scores = g.pointwise(CUDNN_POINTWISE_MUL, {products, scale});
  if (p.settings.causal != Causal::none) scores = hide_later_keys(g, scores);
  const Value peaks = g.reduce_rows(CUDNN_REDUCE_TENSOR_MAX, scores);
  const Value powers =
      g.pointwise(CUDNN_POINTWISE_EXP, {g.pointwise(CUDNN_POINTWISE_SUB, {scores, peaks})});
  const Value sums = g.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, powers);
  g.pointwise(CUDNN_POINTWISE_ADD, {peaks, g.pointwise(CUDNN_POINTWISE_LOG, {sums})},
              p.log_sums ? g.operand(as_column(p.log_sums)) : g.temporary(sums.sizes));
  const Value probabilities = g.pointwise(CUDNN_POINTWISE_DIV, {powers, sums},
                                          g.temporary(scores.sizes, cudnn_type(p.q.type)));
  g.matmul(probabilities, g.operand(p.v), g.operand(p.y));
}

void describe_backward(Builder& g, const attention::Task& p, const Value& scale) {
  const Value q = g.operand(p.q), k = g.operand(p.k.transpose(2, 3)), dy = g.operand(p.dy);
  const Value dots = g.reduce_rows(CUDNN_REDUCE_TENSOR_ADD,
                                   g.pointwise(CUDNN_POINTWISE_MUL, {dy, g.operand(p.y)}));
  const Value means =
      g.pointwise(CUDNN_POINTWISE_MUL, {dots, g.constant(1)}, g.scratch(dots.sizes));

  Value scores = g.pointwise(CUDNN_POINTWISE_MUL, {g.matmul(q, k), scale});
  scores = g.pointwise(CUDNN_POINTWISE_SUB, {scores, g.operand(as_column(p.log_sums))});
  if (p.settings.causal != Causal::none) scores = hide_later_keys(g, scores);
  const Value probabilities = g.pointwise(CUDNN_POINTWISE_EXP, {scores});
  const Tensor transposed = Tensor::packed(p.q.type, scores.sizes).transpose(2, 3);
  g.matmul(g.reshape(probabilities, transposed), dy, g.operand(p.dv));

  Value gradients = g.matmul(dy, g.operand(p.v.transpose(2, 3)));
  gradients = g.pointwise(CUDNN_POINTWISE_SUB, {gradients, means});
  gradients = g.pointwise(CUDNN_POINTWISE_MUL, {gradients, probabilities});
  gradients = g.pointwise(CUDNN_POINTWISE_MUL, {gradients, scale});
  g.matmul(g.reshape(gradients, transposed), q, g.operand(p.dk));
  const Value keys = g.reshape(k, Tensor::strided(DataType::f32, p.k.sizes, p.k.strides));
  g.pointwise(CUDNN_POINTWISE_IDENTITY, {g.matmul(gradients, keys, g.scratch(p.q.sizes))},
              g.operand(p.dq));
}

}  // namespace

std::optional<PeerResult> time_attention(const Problem& problem, const verify::Workload& workload,
                                         Stream& stream, PeerOptions options) {
  const auto* forward = problem.as<AttentionForward>();
  const auto* backward = problem.as<AttentionBackward>();
  if (forward == nullptr && backward == nullptr) return std::nullopt;
  const auto task = forward != nullptr ? attention::Task(*forward) : attention::Task(*backward);
  const AttentionSettings& settings = task.settings;
  if (task.q.type == DataType::f32 || task.q.sizes[1] != task.k.sizes[1] || task.has_extras() ||
      settings.query_lengths || settings.key_lengths || settings.causal == Causal::bottom_right) {
    return std::nullopt;
  }
  Builder builder(stream.device());
  const Value scale =
      builder.constant(settings.scale != 0 ? settings.scale : 1 / std::sqrt(task.q.sizes[3]));
  (task.backward() ? describe_backward : describe_forward)(builder, task, scale);
  options.compiled_plans = true;  // it has no others for attention
  std::optional<PeerResult> result = time_graph(builder.graph(), workload, stream, options);
  if (result) result->workspace_bytes += builder.scratch_bytes();
  return result;
}

}  // namespace cortado::opbench
