// Runs any operation on DLPack tensors, where they lie. The interpreter's lock guards the caches.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "apps/python/module.hpp"
#include "capi/aliases.hpp"
#include "capi/named.hpp"
#include "cortado/require.hpp"
#include "runtime/build_config.hpp"
#include "runtime/numeric.hpp"
#include "runtime/recently_used.hpp"
#include "runtime/scratch.hpp"

namespace cortado::python {
namespace {

using Array = nb::ndarray<nb::ro>;

constexpr int kCpu = -1;
// A plan takes a few KiB, and a model a few for each layer and shape of its input.
constexpr size_t kMostPlans = 4096;
// PyTorch has up to 128 for each GPU.
constexpr size_t kMostStreams = 1024;

// One of the caller's tensors.
struct Given {
  std::string name;
  Array array;
  bool writable = false;

  Given(std::string its_name, nb::handle object) : name(std::move(its_name)) {
    nb::ndarray<> for_writing;
    writable = nb::try_cast(object, for_writing, /*convert=*/false);
    if (writable) array = Array(for_writing);
    require(writable || nb::try_cast(object, array, /*convert=*/false),
            "{} cannot be read through DLPack; give an array or a tensor", name);
  }

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(array.data()); }

  int device() const {
    const int kind = array.device_type();
    if (kind == nb::device::cpu::value || kind == nb::device::cuda_host::value) return kCpu;
    require(kind == nb::device::cuda::value || kind == nb::device::cuda_managed::value,
            "{} is on DLPack device type {}; move it to the CPU or a CUDA GPU", name, kind);
    return array.device_id();
  }

  DataType type() const {
    using enum nb::dlpack::dtype_code;
    const auto is = [&](nb::dlpack::dtype_code code, uint8_t bits) {
      return array.dtype() == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
    };
    if (is(Float, 32)) return DataType::f32;
    if (is(Float, 16)) return DataType::f16;
    if (is(Bfloat, 16)) return DataType::bf16;
    if (is(Int, 32)) return DataType::i32;
    require(is(UInt, 8), "{} must be float32, float16, bfloat16, int32 or uint8; convert it", name);
    return DataType::u8;
  }

  Tensor describe() const {
    Tensor tensor{.type = type(),
                  .sizes = {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                  .strides = {array.stride_ptr(), array.stride_ptr() + array.ndim()},
                  .buffer = Tensor::packed(DataType::f32, {}).buffer};
    const uintptr_t bits = address() | 16;
    tensor.buffer_alignment = static_cast<int>(bits & -bits);
    return tensor;
  }
};

// Copies share the plan, which outlives its place in the cache for as long as one of them does.
struct CachedPlan {
  std::shared_ptr<const Plan> plan;
  std::vector<Operand> operands;  // in the order that they were given
  int device = kCpu;

  Bindings bind(const std::vector<uintptr_t>& addresses) const {
    require(addresses.size() == operands.size(), "the plan has {} tensors, not {}", operands.size(),
            addresses.size());
    Bindings bindings;
    for (size_t i = 0; i < operands.size(); ++i)
      bindings.bind(operands[i].tensor, pointer(addresses[i]));
    return bindings;
  }
};

CachedPlan make_plan(const std::string& line, const std::string& options,
                     const std::vector<Given>& given, const std::vector<Tensor>& tensors,
                     int device) {
  const nb::gil_scoped_release unlocked;
  ProblemDraft draft(line);
  std::vector<Operand> operands;
  for (size_t i = 0; i < given.size(); ++i) {
    draft.set(given[i].name, tensors[i]);
    operands.push_back({given[i].name, tensors[i], Access::read});
  }
  const Problem problem = draft.finish();
  for (const Operand& operand : problem.operands()) {
    const auto place = std::ranges::find(operands, operand.tensor, &Operand::tensor);
    require(place != operands.end(), "{} must be an array or a tensor", operand.name);
    place->access = operand.access;
  }
  return {std::make_shared<Plan>(problem, device == kCpu ? Device::cpu() : Device::cuda(device),
                                 capi::parse_plan_options(options.c_str())),
          operands, device};
}

// Neither cache is ever destroyed: at exit the CUDA runtime may already be gone.
CachedPlan find_plan(const std::string& line, const std::string& options,
                     const std::vector<Given>& given, int device) {
  static auto& plans = *new RecentlyUsed<std::string, CachedPlan>(kMostPlans);
  std::string key = fmt::format("{} # {} on {}", line, options, device);
  std::vector<Tensor> tensors;
  for (const Given& each : given) {
    const Tensor& tensor = tensors.emplace_back(each.describe());
    key += fmt::format(" {}={}", each.name, to_string(tensor));
  }
  return plans.get(key, [&] { return make_plan(line, options, given, tensors, device); });
}

void run_on_cpu(const Plan& plan, const Bindings& bindings) {
  const nb::gil_scoped_release unlocked;
  Stream stream(Device::cpu());
  const Buffer workspace(stream.device(), plan.workspace_bytes());
  plan.run(bindings, workspace.data(), stream);
}

// With a null workspace it takes the stream's.
void run_on_gpu(const CachedPlan& cached, const Bindings& bindings, void* workspace,
                uintptr_t handle) {
  const std::shared_ptr<Stream> stream = callers_stream(cached.device, handle, cached.plan);
  if constexpr (CORTADO_WITH_CUDA != 0) {
    if (workspace == nullptr) workspace = stream_workspace(*stream, cached.plan->workspace_bytes());
  }
  cached.plan->run(bindings, workspace, *stream);
}

// Memory that holds this many bytes from its first aligned address on.
Given allocate_workspace(nb::handle allocate, size_t bytes, int device) {
  const auto ask = [&](size_t size) {
    Given memory("the workspace", allocate(size));
    require(memory.writable && memory.device() == device && memory.describe().is_dense() &&
                memory.array.nbytes() >= size,
            "allocate({}) must return that many consecutive bytes on GPU {}", size, device);
    return memory;
  };
  if (Given memory = ask(bytes); memory.address() % kMemoryAlignment == 0) return memory;
  return ask(bytes + kMemoryAlignment);
}

std::vector<Given> take(const nb::dict& tensors) {
  std::vector<Given> given;
  for (const auto [name, object] : tensors) given.emplace_back(nb::cast<std::string>(name), object);
  return given;
}

CachedPlan prepare(const std::string& line, const std::string& options,
                   const std::vector<Given>& given) {
  const int device = given.empty() ? kCpu : given[0].device();
  for (const Given& each : given) {
    require(each.device() == device, "{} and {} are on different devices; move one of them",
            given[0].name, each.name);
  }
  CachedPlan cached = find_plan(line, options, given, device);
  for (size_t i = 0; i < given.size(); ++i) {
    require(given[i].writable || cached.operands[i].access == Access::read,
            "{} is an output, but is read-only; give a writable array", given[i].name);
  }
  return cached;
}

std::string run(const std::string& line, const std::string& options, const nb::dict& tensors,
                uintptr_t stream, nb::handle allocate) {
  const std::vector<Given> given = take(tensors);
  const CachedPlan cached = prepare(line, options, given);
  std::vector<uintptr_t> addresses(given.size());
  std::ranges::transform(given, addresses.begin(), &Given::address);
  const Bindings bindings = cached.bind(addresses);
  capi::require_no_aliases(cached.plan->problem(), cached.operands, bindings);
  if (cached.device == kCpu) {
    run_on_cpu(*cached.plan, bindings);
  } else if (const size_t bytes = cached.plan->workspace_bytes();
             bytes == 0 || allocate.is_none()) {
    run_on_gpu(cached, bindings, nullptr, stream);
  } else {
    const Given workspace = allocate_workspace(allocate, bytes, cached.device);
    run_on_gpu(cached, bindings, pointer(round_up(workspace.address(), kMemoryAlignment)), stream);
  }
  return cached.plan->choice().name();
}

// For a caller that runs one plan often, and answers for its tensors being like the first ones.
void run_at(const CachedPlan& cached, const std::vector<uintptr_t>& addresses, uintptr_t workspace,
            uintptr_t stream) {
  if (cached.device == kCpu) return run_on_cpu(*cached.plan, cached.bind(addresses));
  run_on_gpu(cached, cached.bind(addresses), pointer(workspace), stream);
}

}  // namespace

std::shared_ptr<Stream> callers_stream(int gpu, uintptr_t handle,
                                       [[maybe_unused]] std::shared_ptr<const void> work) {
  static auto& streams =
      *new RecentlyUsed<std::pair<int, uintptr_t>, std::shared_ptr<Stream>>(kMostStreams);
  std::shared_ptr<Stream> stream = streams.get(
      {gpu, handle}, [&] { return std::make_shared<Stream>(Device::cuda(gpu), pointer(handle)); });
  if constexpr (CORTADO_WITH_CUDA != 0) keep_for_capture(*stream, std::move(work));
  return stream;
}

void define_operations(nb::module_& module) {
  module.def("run", run, nb::arg("line"), nb::arg("options"), nb::arg("tensors"), nb::arg("stream"),
             nb::arg("allocate").none());
  nb::class_<CachedPlan>(module, "Plan")
      .def_prop_ro("workspace_bytes",
                   [](const CachedPlan& cached) { return cached.plan->workspace_bytes(); })
      .def("run", run_at);
  module.def("prepare",
             [](const std::string& line, const std::string& options, const nb::dict& tensors) {
               return prepare(line, options, take(tensors));
             });
}

}  // namespace cortado::python
