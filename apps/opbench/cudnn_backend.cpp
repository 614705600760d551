#include "opbench/cudnn_backend.hpp"

#include "opbench/timing.hpp"

namespace cortado::opbench {
namespace {

bool is_allowed(const Descriptor& configuration, bool true_fp32, const PeerOptions& options) {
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

std::vector<PeerPlan> build_plans(const Descriptor& graph, bool true_fp32,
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
      if (!is_allowed(configuration, true_fp32, options)) continue;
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

cudnnDataType_t cudnn_type(DataType type) {
  if (type == DataType::bf16) return CUDNN_DATA_BFLOAT16;
  return type == DataType::f16 ? CUDNN_DATA_HALF : CUDNN_DATA_FLOAT;
}

std::optional<PeerResult> time_graph(const PeerGraph& graph, const verify::Workload& workload,
                                     Stream& stream, const PeerOptions& options) {
  const Descriptor described =
      Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
          .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, graph.operations)
          .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle())
          .finish("describing the graph");
  std::vector<Descriptor> heuristics;  // outlive the plans that came from them
  std::vector<PeerPlan> plans = build_plans(described, graph.true_fp32, options,
                                            stream.device().free_bytes() / 2, heuristics);
  if (plans.empty()) return std::nullopt;

  const Buffer workspace(stream.device(),
                         std::ranges::max(plans, {}, &PeerPlan::workspace_bytes).workspace_bytes);
  std::vector<Descriptor> packs;
  for (int copy = 0; copy < workload.copies(); ++copy) {
    Dims ids;
    std::vector<void*> addresses;
    for (const auto& [id, address] : graph.addresses(workload.bindings(copy))) {
      ids.push_back(id);
      addresses.push_back(address);
    }
    packs.push_back(
        Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
            .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
            .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses)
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
