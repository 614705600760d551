// The functions of cortado.h. Each checks its pointers, and turns exceptions into a status.
#include <algorithm>
#include <bit>
#include <cstdio>

#include "capi/aliases.hpp"
#include "capi/named.hpp"
#include "cortado.h"
#include "cortado/require.hpp"
#include "plan/text.hpp"
#include "runtime/build_config.hpp"

#if CORTADO_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

using namespace cortado;

struct cortado_stream {
  Stream stream;
};
struct cortado_buffer {
  Buffer buffer;
};
struct cortado_tensor {
  Tensor tensor;
};
struct cortado_problem {
  ProblemDraft draft;
};
struct cortado_plan {
  Plan plan;
  NamedTensors tensors;
  std::vector<Operand> operands;
  std::string description;
};
struct cortado_graph {
  Graph graph;
  NamedTensors externals;
};
struct cortado_executable {
  Executable executable;
  NamedTensors externals;
  std::vector<Operand> operands;
  std::string description;
};

namespace {

// Of a fixed size, so that reporting a failed allocation needs none.
thread_local char last_error[4096];

cortado_status report(cortado_status status, const char* function, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s: %s", function, message);
  return status;
}

cortado_status status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::invalid: return CORTADO_INVALID;
    case ErrorKind::unsupported: return CORTADO_UNSUPPORTED;
    case ErrorKind::out_of_memory: return CORTADO_OUT_OF_MEMORY;
    case ErrorKind::device: return CORTADO_DEVICE_ERROR;
  }
  return CORTADO_INTERNAL_ERROR;
}

// Call it while handling an exception.
cortado_status report_exception(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(status_of(error.kind()), function, error.what());
  } catch (const std::bad_alloc&) {
    return report(CORTADO_OUT_OF_MEMORY, function, "the host has no free memory left");
  } catch (const std::exception& error) {
    return report(CORTADO_INTERNAL_ERROR, function, error.what());
  } catch (...) {
    return report(CORTADO_INTERNAL_ERROR, function, "an unknown exception was thrown");
  }
}

template <class Body>
cortado_status guarded(const char* function, Body body) noexcept {
  try {
    body();
    return CORTADO_OK;
  } catch (...) {
    return report_exception(function);
  }
}

template <class T>
T* present(T* pointer, const char* name) {
  require(pointer != nullptr, "{} is null", name);
  return pointer;
}

// `make` returns the handle's contents.
template <class Handle, class Make>
cortado_status create(const char* function, Handle** result, Make make) {
  return guarded(function, [&] {
    *present(result, "the place for the new handle") = nullptr;
    *result = new Handle{make()};
  });
}

Device device_at(int index) {
  require(index >= CORTADO_CPU, "device is {}; give CORTADO_CPU or a GPU's index", index);
  return index == CORTADO_CPU ? Device::cpu() : Device::cuda(index);
}

Tensor checked(Tensor tensor) {
  require(std::ranges::all_of(tensor.strides, [](int64_t stride) { return stride >= 0; }),
          "the strides are {}, but none may be negative", join(tensor.strides, ','));
  require(tensor.buffer_alignment >= static_cast<int>(size_of(tensor.type)) &&
              std::has_single_bit(static_cast<unsigned>(tensor.buffer_alignment)),
          "alignment is {}; give a power of two no less than an element's size, such as 16",
          tensor.buffer_alignment);
  tensor.buffer_alignment = std::min(tensor.buffer_alignment, 16);
  tensor.extent();  // throws if it overflows
  return tensor;
}

Tensor make_tensor(DataType type, int rank, const int64_t* sizes, const int64_t* strides) {
  require(rank >= 0 && rank <= kMaxRank, "rank is {}, but must be from 0 to {}", rank, kMaxRank);
  if (rank > 0) present(sizes, "sizes");
  const Dims dims(sizes, sizes + rank);
  return strides == nullptr ? Tensor::packed(type, dims)
                            : Tensor::strided(type, dims, Dims(strides, strides + rank));
}

bool lies_within(const Tensor& part, const Tensor& whole) {
  return part.count() == 0 || (part.offset >= whole.offset &&
                               part.offset - whole.offset <= whole.extent() - part.extent());
}

// Only what is declared has its bytes checked at binding, so no problem may reach beyond it.
void require_declared(const Operand& operand, const NamedTensors& externals) {
  const bool declared = std::ranges::any_of(externals, [&](const auto& entry) {
    return entry.second.buffer == operand.tensor.buffer &&
           lies_within(operand.tensor, entry.second);
  });
  require(declared, "{} reaches beyond the view that is external; declare the whole tensor",
          operand.name);
}

std::span<const cortado_binding> as_span(const cortado_binding* bindings, size_t count) {
  return {count == 0 ? bindings : present(bindings, "bindings"), count};
}

void require_scratch(const char* name, const void* data, size_t bytes, size_t needed) {
  if (needed == 0) return;
  require(data != nullptr, "the {} is null, but {} bytes are needed", name, needed);
  require(bytes >= needed, "the {} has {} bytes, but {} are needed", name, bytes, needed);
  require(reinterpret_cast<uintptr_t>(data) % kMemoryAlignment == 0,
          "the {} is at {}, which is not aligned to {} bytes", name, data, kMemoryAlignment);
}

std::string describe(const Problem& problem, const Choice& choice) {
  return problem.to_string() + " # " + choice.name();
}

}  // namespace

const char* cortado_last_error() { return last_error; }

const char* cortado_version(int* cuda_built_for, int* cuda_found) {
  int built_for = 0;
  int found = 0;
#if CORTADO_WITH_CUDA
  built_for = CUDART_VERSION;
  if (cuda_found != nullptr) cudaDriverGetVersion(&found);
#endif
  if (cuda_built_for != nullptr) *cuda_built_for = built_for;
  if (cuda_found != nullptr) *cuda_found = found;
  return CORTADO_VERSION;
}

int cortado_gpu_count() { return cuda_device_count(); }

cortado_status cortado_stream_create(int device, cortado_stream** stream) {
  return create(__func__, stream, [&] { return Stream(device_at(device)); });
}

cortado_status cortado_stream_borrow(int device, void* cuda_stream, cortado_stream** stream) {
  return create(__func__, stream, [&] {
    require(device != CORTADO_CPU || cuda_stream == nullptr,
            "the CPU cannot use a CUDA stream; give its GPU's index");
    return Stream(device_at(device), cuda_stream);
  });
}

cortado_status cortado_stream_copy(cortado_stream* stream, void* to, const void* from,
                                   size_t bytes) {
  return guarded(__func__, [&] {
    present(stream, "stream");
    if (bytes > 0) stream->stream.copy(present(to, "to"), present(from, "from"), bytes);
  });
}

cortado_status cortado_stream_synchronize(cortado_stream* stream) {
  return guarded(__func__, [&] { present(stream, "stream")->stream.synchronize(); });
}

void cortado_stream_destroy(cortado_stream* stream) { delete stream; }

cortado_status cortado_buffer_create(int device, size_t bytes, void** data,
                                     cortado_buffer** buffer) {
  return create(__func__, buffer, [&] {
    *present(data, "data") = nullptr;
    require(bytes <= PTRDIFF_MAX, "bytes is {}, which is more than any device has", bytes);
    Buffer memory(device_at(device), bytes);
    *data = memory.data();
    return memory;
  });
}

void cortado_buffer_destroy(cortado_buffer* buffer) { delete buffer; }

cortado_status cortado_tensor_create(int type, int rank, const int64_t* sizes,
                                     const int64_t* strides, int alignment,
                                     cortado_tensor** tensor) {
  return create(__func__, tensor, [&] {
    constexpr DataType kTypes[] = {DataType::f32, DataType::f16, DataType::bf16, DataType::u8,
                                   DataType::i32};
    require(type >= CORTADO_F32 && type <= CORTADO_I32,
            "type is {}; give CORTADO_F32, _F16, _BF16, _U8 or _I32", type);
    Tensor made = make_tensor(kTypes[type - CORTADO_F32], rank, sizes, strides);
    made.buffer_alignment = alignment;
    return checked(made);
  });
}

cortado_status cortado_tensor_parse(const char* text, cortado_tensor** tensor) {
  return create(__func__, tensor, [&] { return checked(parse_tensor(present(text, "text"))); });
}

cortado_status cortado_tensor_view(const cortado_tensor* base, int rank, const int64_t* sizes,
                                   const int64_t* strides, int64_t offset, cortado_tensor** view) {
  return create(__func__, view, [&] {
    const Tensor& whole = present(base, "base")->tensor;
    Tensor part = checked(make_tensor(whole.type, rank, sizes, strides));
    require(offset >= 0 && offset <= whole.extent() - part.extent(),
            "{} at offset {} does not lie within {}", to_string(part), offset, to_string(whole));
    part.offset = whole.offset + offset;
    part.buffer = whole.buffer;
    part.buffer_alignment = whole.buffer_alignment;
    return part;
  });
}

void cortado_tensor_destroy(cortado_tensor* tensor) { delete tensor; }

cortado_status cortado_problem_create(const char* line, cortado_problem** problem) {
  return create(__func__, problem, [&] { return ProblemDraft(present(line, "line")); });
}

cortado_status cortado_problem_set_tensor(cortado_problem* problem, const char* name,
                                          const cortado_tensor* tensor) {
  return guarded(__func__, [&] {
    present(problem, "problem")
        ->draft.set(present(name, "name"), present(tensor, "tensor")->tensor);
  });
}

cortado_status cortado_problem_set(cortado_problem* problem, const char* name, const char* value) {
  return guarded(__func__, [&] {
    present(problem, "problem")->draft.set(present(name, "name"), present(value, "value"));
  });
}

void cortado_problem_destroy(cortado_problem* problem) { delete problem; }

cortado_status cortado_plan_create(const cortado_problem* problem, int device, const char* options,
                                   cortado_plan** plan) {
  return create(__func__, plan, [&] {
    const ProblemDraft& draft = present(problem, "problem")->draft;
    const Plan made(draft.finish(), device_at(device), capi::parse_plan_options(options));
    return cortado_plan{made, draft.tensors(), capi::operands_of(made.problem(), draft.tensors()),
                        describe(made.problem(), made.choice())};
  });
}

cortado_status cortado_plan_workspace_bytes(const cortado_plan* plan, size_t* bytes) {
  return guarded(__func__,
                 [&] { *present(bytes, "bytes") = present(plan, "plan")->plan.workspace_bytes(); });
}

cortado_status cortado_plan_describe(const cortado_plan* plan, const char** text) {
  return guarded(__func__,
                 [&] { *present(text, "text") = present(plan, "plan")->description.c_str(); });
}

cortado_status cortado_plan_run(const cortado_plan* plan, const cortado_binding* bindings,
                                size_t count, void* workspace, size_t workspace_bytes,
                                cortado_stream* stream) {
  return guarded(__func__, [&] {
    present(plan, "plan");
    present(stream, "stream");
    const Bindings bound = capi::bind_all(plan->tensors, as_span(bindings, count));
    capi::require_no_aliases(plan->plan.problem(), plan->operands, bound);
    require_scratch("workspace", workspace, workspace_bytes, plan->plan.workspace_bytes());
    plan->plan.run(bound, workspace, stream->stream);
  });
}

void cortado_plan_destroy(cortado_plan* plan) { delete plan; }

cortado_status cortado_graph_create(cortado_graph** graph) {
  return create(__func__, graph, [] { return cortado_graph{}; });
}

cortado_status cortado_graph_external(cortado_graph* graph, const char* name,
                                      const cortado_tensor* tensor) {
  return guarded(__func__, [&] {
    present(graph, "graph");
    const Tensor& value = present(tensor, "tensor")->tensor;
    require(graph->externals.emplace(present(name, "name"), value).second,
            "a tensor is already called '{}'; choose another name", name);
    graph->graph.external(value);
  });
}

cortado_status cortado_graph_add(cortado_graph* graph, const cortado_problem* problem) {
  return guarded(__func__, [&] {
    Graph& nodes = present(graph, "graph")->graph;
    nodes.set_label("problem " + std::to_string(nodes.nodes().size()));
    nodes.add(present(problem, "problem")->draft.finish());
  });
}

cortado_status cortado_graph_cut(cortado_graph* graph) {
  return guarded(__func__, [&] { present(graph, "graph")->graph.cut(); });
}

void cortado_graph_destroy(cortado_graph* graph) { delete graph; }

cortado_status cortado_executable_create(const cortado_graph* graph, int device,
                                         const char* options, cortado_executable** executable) {
  return create(__func__, executable, [&] {
    for (const Graph::Entry& node : present(graph, "graph")->graph.nodes()) {
      for (const Operand& operand : node.problem.operands()) {
        if (graph->graph.is_external(operand.tensor)) require_declared(operand, graph->externals);
      }
    }
    Executable made(graph->graph, device_at(device), capi::parse_graph_options(options));
    std::string description;
    for (const Step& step : made.steps()) description += describe(step.problem, step.choice) + "\n";
    return cortado_executable{std::move(made), graph->externals,
                              capi::operands_of(graph->graph, graph->externals), description};
  });
}

cortado_status cortado_executable_arena_bytes(const cortado_executable* executable, size_t* bytes) {
  return guarded(__func__, [&] {
    *present(bytes, "bytes") = present(executable, "executable")->executable.arena_bytes();
  });
}

cortado_status cortado_executable_describe(const cortado_executable* executable,
                                           const char** text) {
  return guarded(__func__, [&] {
    *present(text, "text") = present(executable, "executable")->description.c_str();
  });
}

cortado_status cortado_executable_bind(cortado_executable* executable,
                                       const cortado_binding* bindings, size_t count, void* arena,
                                       size_t arena_bytes) {
  return guarded(__func__, [&] {
    present(executable, "executable");
    const Bindings bound = capi::bind_all(executable->externals, as_span(bindings, count));
    capi::require_no_aliases(executable->operands, bound);
    require_scratch("arena", arena, arena_bytes, executable->executable.arena_bytes());
    executable->executable.bind(bound, arena);
  });
}

cortado_status cortado_executable_run(cortado_executable* executable, int part,
                                      cortado_stream* stream) {
  return guarded(__func__, [&] {
    Executable& compiled = present(executable, "executable")->executable;
    Stream& on = present(stream, "stream")->stream;
    if (part == CORTADO_ALL_PARTS) return compiled.run(on);
    compiled.run(on, part);
  });
}

void cortado_executable_destroy(cortado_executable* executable) { delete executable; }
