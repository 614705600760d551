// Runs a convolution through cuDNN's graph API, choosing as PyTorch's benchmark mode does: the
// plans that the heuristics rank first are timed, with no limit on workspace.
#include <cudnn.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "conv/task.hpp"
#include "core/require.hpp"
#include "opbench/peer.hpp"
#include "opbench/timing.hpp"

namespace cortado::opbench {
namespace {

void check(cudnnStatus_t status, const char* what) {
  require(status == CUDNN_STATUS_SUCCESS, "cuDNN failed in {}: {}", what,
          cudnnGetErrorString(status));
}

cudnnHandle_t handle() {
  static const cudnnHandle_t kHandle = [] {
    cudnnHandle_t created = nullptr;
    check(cudnnCreate(&created), "starting");
    return created;
  }();
  return kHandle;
}

// Keeps alive the descriptors that it refers to.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t created = nullptr;
    check(cudnnBackendCreateDescriptor(type, &created), "creating a descriptor");
    raw_.reset(created, cudnnBackendDestroyDescriptor);
  }

  cudnnBackendDescriptor_t raw() const { return raw_.get(); }

  template <class T>
  Descriptor& set(Name name, Type type, const std::vector<T>& values) {
    check(cudnnBackendSetAttribute(raw(), name, type, std::ssize(values),
                                   static_cast<const void*>(values.data())),
          fmt::format("setting attribute {}", static_cast<int>(name)).c_str());
    return *this;
  }
  template <class T>
  Descriptor& set(Name name, Type type, T value) {
    return set(name, type, std::vector<T>{value});
  }
  Descriptor& set(Name name, const Dims& values) { return set(name, CUDNN_TYPE_INT64, values); }
  Descriptor& set(Name name, const Descriptor& other) {
    parts_.push_back(other);
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, other.raw());
  }

  // Empty if cuDNN has none.
  template <class T>
  std::vector<T> get(Name name, Type type) const {
    std::vector<T> values(64);
    int64_t count = 0;
    if (cudnnBackendGetAttribute(raw(), name, type, std::ssize(values), &count, values.data()) !=
        CUDNN_STATUS_SUCCESS) {
      return {};
    }
    values.resize(std::min(count, std::ssize(values)));
    return values;
  }
  std::vector<Descriptor> get(Name name, cudnnBackendDescriptorType_t type, int64_t most) const {
    std::vector<Descriptor> found;
    std::vector<cudnnBackendDescriptor_t> raws;
    for (int64_t i = 0; i < most; ++i) raws.push_back(found.emplace_back(type).raw());
    int64_t count = 0;
    if (most == 0 ||
        cudnnBackendGetAttribute(raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, &count,
                                 static_cast<void*>(raws.data())) != CUDNN_STATUS_SUCCESS) {
      return {};
    }
    found.erase(found.begin() + std::min(count, most), found.end());
    return found;
  }

  bool try_finish() const { return cudnnBackendFinalize(raw()) == CUDNN_STATUS_SUCCESS; }
  Descriptor finish(const char* what) const {
    check(cudnnBackendFinalize(raw()), what);
    return *this;
  }

 private:
  std::vector<Descriptor> parts_;
  std::shared_ptr<void> raw_;
};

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
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
           type == DataType::bf16  ? CUDNN_DATA_BFLOAT16
           : type == DataType::f16 ? CUDNN_DATA_HALF
                                   : CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, sizes)
      .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Dims{id})
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT,
           Dims{tensor.alignment() == 16 && tensor.offset == 0 ? 32 : tensor.alignment()})
      .finish("describing a tensor");
}

Descriptor describe_graph(const ConvTask& task) {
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
  const Descriptor operation = Descriptor(names.type)
                                   .set(names.x, describe_tensor(task.x, task.x.type, 'x'))
                                   .set(names.w, describe_tensor(task.w, task.x.type, 'w'))
                                   .set(names.y, describe_tensor(task.y, task.x.type, 'y'))
                                   .set(names.convolution, convolution)
                                   .set(names.alpha, CUDNN_TYPE_FLOAT, task.alpha)
                                   .set(names.beta, CUDNN_TYPE_FLOAT, task.beta)
                                   .finish("describing the operation");
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle())
      .finish("describing the graph");
}

bool is_allowed(const Descriptor& configuration, const ConvTask& task, const PeerOptions& options) {
  const bool true_fp32 = task.x.type == DataType::f32 && task.math == Math::exact;
  for (const Descriptor& engine :
       configuration.get(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)) {
    for (const auto note : engine.get<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                                                   CUDNN_TYPE_NUMERICAL_NOTE)) {
      if (note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) return false;
      if (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && true_fp32) return false;
    }
    for (const auto note : engine.get<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                                                  CUDNN_TYPE_BEHAVIOR_NOTE)) {
      if (note == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION && !options.compiled_plans) return false;
    }
  }
  return true;
}

struct PeerPlan {
  Descriptor plan;
  size_t workspace_bytes;
  double rough_seconds = 0;
};

std::vector<PeerPlan> build_plans(const Descriptor& graph, const ConvTask& task,
                                  const PeerOptions& options, size_t workspace_limit,
                                  std::vector<Descriptor>& keep) {
  std::vector<PeerPlan> plans;
  for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
    int64_t count = 0;
    if (!plans.empty() || !heuristics.try_finish() ||
        cudnnBackendGetAttribute(heuristics.raw(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                 CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count,
                                 nullptr) != CUDNN_STATUS_SUCCESS) {
      continue;
    }
    keep.push_back(heuristics);
    for (const Descriptor& configuration :
         heuristics.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count)) {
      if (std::ssize(plans) == options.plans) break;
      if (!is_allowed(configuration, task, options)) continue;
      Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
          .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle());
      if (!plan.try_finish()) continue;
      int64_t bytes = 0;
      check(cudnnBackendGetAttribute(plan.raw(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                     CUDNN_TYPE_INT64, 1, nullptr, &bytes),
            "asking for the workspace");
      if (static_cast<size_t>(bytes) <= workspace_limit)
        plans.push_back({plan, static_cast<size_t>(bytes)});
    }
  }
  return plans;
}

}  // namespace

std::string peer_version() {
  const size_t number = cudnnGetVersion();
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

std::optional<PeerResult> time_peer(const Problem& problem, const verify::Workload& workload,
                                    Stream& stream, const PeerOptions& options) {
  const std::optional<ConvTask> task = ConvTask::of(problem);
  if (!task || task->bias || task->addend || task->activation != Activation::none ||
      task->shape.unshared || task->shape.flops() == 0) {
    return std::nullopt;
  }
  std::vector<Descriptor> heuristics;  // outlive the plans that came from them
  std::vector<PeerPlan> plans = build_plans(describe_graph(*task), *task, options,
                                            stream.device().free_bytes() / 2, heuristics);
  if (plans.empty()) return std::nullopt;

  const Buffer workspace(stream.device(),
                         std::ranges::max(plans, {}, &PeerPlan::workspace_bytes).workspace_bytes);
  std::vector<Descriptor> packs;
  for (int copy = 0; copy < workload.copies(); ++copy) {
    const Bindings& bindings = workload.bindings(copy);
    packs.push_back(
        Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
            .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Dims{'x', 'w', 'y'})
            .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
                 std::vector{bindings[task->x], bindings[task->w], bindings[task->y]})
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace.data())
            .finish("binding the operands"));
  }
  check(cudnnSetStream(handle(), static_cast<cudaStream_t>(stream.native())), "setting the stream");
  const auto call_of = [&](const PeerPlan& plan) -> Call {
    return [&packs, &plan](int copy, Stream& /*stream*/) {
      check(cudnnBackendExecute(handle(), plan.plan.raw(), packs[copy].raw()), "running a plan");
    };
  };

  // A plan's first run also loads its code. Those that come close to the best get a real timing.
  std::erase_if(plans, [&](const PeerPlan& plan) {
    return cudnnBackendExecute(handle(), plan.plan.raw(), packs[0].raw()) != CUDNN_STATUS_SUCCESS;
  });
  for (PeerPlan& plan : plans) plan.rough_seconds = time_once(call_of(plan), stream);
  std::ranges::sort(plans, {}, &PeerPlan::rough_seconds);
  std::optional<PeerResult> best;
  for (const PeerPlan& plan : plans) {
    if (plan.rough_seconds > plans[0].rough_seconds * 1.05 + 8e-6) break;
    const double seconds = time_replays(call_of(plan), workload.copies(), stream);
    if (!best || seconds < best->seconds) best = {seconds, plan.workspace_bytes};
  }
  return best;
}

}  // namespace cortado::opbench
