// Puts a problem to cuDNN, and describes a convolution in its graph API.
#include "cortado/group_norm.hpp"
#include "cortado/rnn.hpp"
#include "opbench/cudnn_backend.hpp"
#include "ops/conv/task.hpp"

namespace cortado::opbench {
namespace {

Descriptor describe_tensor(const Tensor& tensor, DataType type, int64_t id) {
  Dims sizes = tensor.sizes;
  Dims strides = tensor.strides;
  if (tensor.rank() == 3) {  // cuDNN has no 1-D convolution
    sizes.insert(sizes.begin() + 2, 1);
    strides.insert(strides.begin() + 2, tensor.strides[2] * tensor.sizes[2]);
  }
  // It reads the layout from the strides of size-1 axes too.
  if (tensor.is_channels_last()) strides = Tensor::channels_last(type, sizes).strides;
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, cudnn_type(type))
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, sizes)
      .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Dims{id})
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT,
           Dims{tensor.alignment() == 16 && tensor.offset == 0 ? 32 : tensor.alignment()})
      .finish("describing a tensor");
}

Descriptor describe_convolution(const ConvTask& task) {
  const ConvShape& shape = task.shape;
  const int axes = std::max(shape.axes, 2);
  const auto last = [&](const int64_t* values) {
    return Dims(values + kConvAxes - axes, values + kConvAxes);
  };
  const Descriptor convolution =
      Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
          .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
          .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
               shape.flip ? CUDNN_CONVOLUTION : CUDNN_CROSS_CORRELATION)
          .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Dims{axes})
          .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, last(shape.pad))
          .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, last(shape.pad_after))
          .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, last(shape.dilation))
          .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, last(shape.stride))
          .finish("describing the convolution");

  struct Names {
    cudnnBackendDescriptorType_t type;
    Descriptor::Name x, w, y, convolution, alpha, beta;
  };
#define CORTADO_NAMES(type, pass, x, w, y)                  \
  {CUDNN_BACKEND_OPERATION_CONVOLUTION_##type##_DESCRIPTOR, \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##x,           \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##w,           \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##y,           \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_CONV_DESC,     \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_ALPHA,         \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_BETA}
  constexpr Names kNames[] = {CORTADO_NAMES(FORWARD, FORWARD, X, W, Y),
                              CORTADO_NAMES(BACKWARD_DATA, BWD_DATA, DX, W, DY),
                              CORTADO_NAMES(BACKWARD_FILTER, BWD_FILTER, X, DW, DY)};
#undef CORTADO_NAMES
  const Names& names = kNames[static_cast<int>(task.pass)];
  // An f32 gradient of 16-bit data is given to cuDNN in the data's type.
  return Descriptor(names.type)
      .set(names.x, describe_tensor(task.x, task.x.type, 'x'))
      .set(names.w, describe_tensor(task.w, task.x.type, 'w'))
      .set(names.y, describe_tensor(task.y, task.x.type, 'y'))
      .set(names.convolution, convolution)
      .set(names.alpha, CUDNN_TYPE_FLOAT, task.alpha)
      .set(names.beta, CUDNN_TYPE_FLOAT, task.beta)
      .finish("describing the operation");
}

}  // namespace

std::string peer_version() {
  const size_t number = cudnnGetVersion();
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

std::optional<PeerResult> time_peer(const Problem& problem, const verify::Workload& workload,
                                    Stream& stream, const PeerOptions& options) {
  if (problem.as<RnnForward>() || problem.as<RnnBackward>())
    return time_rnn(problem, workload, stream);
  if (problem.as<GroupNormForward>() || problem.as<GroupNormBackward>())
    return time_norm(problem, workload, stream, options);
  const std::optional<ConvTask> task = ConvTask::of(problem);
  if (!task) return time_attention(problem, workload, stream, options);
  if (task->bias || task->addend || task->activation != Activation::none || task->shape.unshared ||
      task->shape.flops() == 0) {
    return std::nullopt;
  }
  const auto addresses = [&](const Bindings& bindings) -> std::map<int64_t, void*> {
    return {{'x', bindings[task->x]}, {'w', bindings[task->w]}, {'y', bindings[task->y]}};
  };
  const bool true_fp32 = task->x.type == DataType::f32 && task->math == Math::exact;
  return time_graph({{describe_convolution(*task)}, addresses, true_fp32}, workload, stream,
                    options);
}

}  // namespace cortado::opbench
