// Describes layer, RMS, instance and group norm in cuDNN's graph API.
#include "cortado/group_norm.hpp"
#include "opbench/cudnn_backend.hpp"

namespace cortado::opbench {
namespace {

// The tensors of one operation. cuDNN wants four axes in each.
class Operands {
 public:
  explicit Operands(cudnnBackendDescriptorType_t type) : operation(type) {}

  void add(Descriptor::Name name, const Tensor& tensor, int first_axis = 0) {
    if (!tensor) return;
    Tensor view = tensor.along(first_axis, 4);
    view.strides = (view.is_channels_last() ? Tensor::channels_last(view.type, view.sizes)
                                            : Tensor::packed(view.type, view.sizes))
                       .strides;
    operation.set(name, describe(name, view).finish("describing a tensor"));
    tensors_[name] = tensor;
  }
  void add_epsilon(Descriptor::Name name, const float& epsilon) {
    operation.set(name, describe(name, Tensor::packed(DataType::f32, {1, 1, 1, 1}))
                            .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, uint8_t{1})
                            .finish("describing epsilon"));
    constants_[name] = const_cast<float*>(&epsilon);
  }

  PeerGraph graph() const {
    return {{operation.finish("describing the norm")}, [this](const Bindings& bindings) {
              std::map<int64_t, void*> addresses = constants_;
              for (const auto& [id, tensor] : tensors_) addresses[id] = bindings[tensor];
              return addresses;
            }};
  }

  Descriptor operation;

 private:
  static Descriptor describe(int64_t id, const Tensor& tensor) {
    return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, cudnn_type(tensor.type))
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, tensor.sizes)
        .set(CUDNN_ATTR_TENSOR_STRIDES, tensor.strides)
        .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Dims{id})
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Dims{16});
  }

  std::map<int64_t, Tensor> tensors_;
  std::map<int64_t, void*> constants_;
};

cudnnBackendNormMode_t mode_of(const Tensor& x, const Tensor& inverse_deviation, bool centred) {
  if (!centred) return CUDNN_RMS_NORM;
  if (x.rank() == 2 && inverse_deviation.sizes[1] == 1) return CUDNN_LAYER_NORM;
  return inverse_deviation.sizes[1] == x.sizes[1] ? CUDNN_INSTANCE_NORM : CUDNN_GROUP_NORM;
}

Operands describe(const GroupNormForward& p) {
  Operands operands(CUDNN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR);
  operands.operation
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_MODE, CUDNN_TYPE_NORM_MODE,
           mode_of(p.x, p.inverse_deviation, p.centred))
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, CUDNN_TYPE_NORM_FWD_PHASE, CUDNN_NORM_FWD_TRAINING);
  operands.add(CUDNN_ATTR_OPERATION_NORM_FWD_XDESC, p.x);
  operands.add(CUDNN_ATTR_OPERATION_NORM_FWD_YDESC, p.y);
  operands.add(CUDNN_ATTR_OPERATION_NORM_FWD_MEAN_DESC, p.mean);
  operands.add(CUDNN_ATTR_OPERATION_NORM_FWD_INV_VARIANCE_DESC, p.inverse_deviation);
  operands.add(CUDNN_ATTR_OPERATION_NORM_FWD_SCALE_DESC, p.scale, 1);
  operands.add(CUDNN_ATTR_OPERATION_NORM_FWD_BIAS_DESC, p.shift, 1);
  operands.add_epsilon(CUDNN_ATTR_OPERATION_NORM_FWD_EPSILON_DESC, p.epsilon);
  return operands;
}

Operands describe(const GroupNormBackward& p) {
  Operands operands(CUDNN_BACKEND_OPERATION_NORM_BACKWARD_DESCRIPTOR);
  operands.operation.set(CUDNN_ATTR_OPERATION_NORM_BWD_MODE, CUDNN_TYPE_NORM_MODE,
                         mode_of(p.x, p.inverse_deviation, static_cast<bool>(p.mean)));
  operands.add(CUDNN_ATTR_OPERATION_NORM_BWD_XDESC, p.x);
  operands.add(CUDNN_ATTR_OPERATION_NORM_BWD_DYDESC, p.dy);
  operands.add(CUDNN_ATTR_OPERATION_NORM_BWD_DXDESC, p.dx);
  operands.add(CUDNN_ATTR_OPERATION_NORM_BWD_MEAN_DESC, p.mean);
  operands.add(CUDNN_ATTR_OPERATION_NORM_BWD_INV_VARIANCE_DESC, p.inverse_deviation);
  operands.add(CUDNN_ATTR_OPERATION_NORM_BWD_SCALE_DESC, p.scale, 1);
  operands.add(CUDNN_ATTR_OPERATION_NORM_BWD_DSCALE_DESC, p.dscale, 1);
  operands.add(CUDNN_ATTR_OPERATION_NORM_BWD_DBIAS_DESC, p.dshift, 1);
  return operands;
}

template <class P>
std::optional<PeerResult> time_pass(const P& p, const verify::Workload& workload, Stream& stream,
                                    const PeerOptions& options) {
  if (p.x.rank() > 4 || !p.scale || !p.inverse_deviation) return std::nullopt;
  for (const Operand& operand : Problem(p).operands()) {
    const Tensor& t = operand.tensor;
    if (t.alignment() < 16 || !(t.is_packed() || t.is_channels_last())) return std::nullopt;
  }
  const Operands operands = describe(p);
  return time_graph(operands.graph(), workload, stream, options);
}

}  // namespace

std::optional<PeerResult> time_norm(const Problem& problem, const verify::Workload& workload,
                                    Stream& stream, PeerOptions options) {
  options.compiled_plans = true;  // its fast norms are among them
  options.plans = std::min(options.plans, 2);
  const auto* forward = problem.as<GroupNormForward>();
  return forward != nullptr
             ? time_pass(*forward, workload, stream, options)
             : time_pass(*problem.as<GroupNormBackward>(), workload, stream, options);
}

}  // namespace cortado::opbench
