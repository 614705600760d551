// A GPU as a device, over the CUDA runtime.
#include <dlfcn.h>

#include "cortado/require.hpp"
#include "cuda/host.hpp"
#include "runtime/backend.hpp"

namespace cortado {
namespace {

// Lets this thread make calls that a capture elsewhere in the process would forbid.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(void* event) { return static_cast<cudaEvent_t>(event); }

// Asks the driver itself, since a call into the runtime may open GPU 0 for a thread that has none.
bool thread_has_context() {
  static const auto kGetContext = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    return reinterpret_cast<int (*)(void**)>(driver ? dlsym(driver, "cuCtxGetCurrent") : nullptr);
  }();
  void* context = nullptr;
  return kGetContext != nullptr && kGetContext(&context) == 0 && context != nullptr;
}

// Owns something of the current GPU's. The thread that lets go of it may never have chosen a GPU.
template <class T, class Destroy>
std::shared_ptr<T> own(T* object, Destroy destroy) {
  int index = 0;
  cudaGetDevice(&index);
  return {object, [index, destroy](T* owned) {
            const DeviceScope scope(Device{.kind = DeviceKind::cuda, .index = index});
            const RelaxedCapture relaxed;
            destroy(owned);
          }};
}

class CudaBackend final : public Backend {
 public:
  int select(int index) override {
    const bool has_context = thread_has_context();
    // A new thread has no context, and cuBLASLt and the driver need one. It then keeps this device:
    // going back to device 0 would make a context there, and take its memory.
    int previous = index;
    if (has_context) cudaGetDevice(&previous);
    if (!has_context || previous != index) cudaSetDevice(index);
    return previous;
  }
  size_t free_bytes() override {
    size_t free = 0;
    size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return free;
  }
  Handle allocate(size_t bytes, bool pinned) override {
    const RelaxedCapture relaxed;
    void* data = nullptr;
    const cudaError_t status = pinned ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    check_cuda(status, "allocating memory");
    return own(data, pinned ? cudaFreeHost : cudaFree);
  }
  Handle allocate_zeros(size_t bytes) override {
    const RelaxedCapture relaxed;
    Handle memory = allocate(bytes, false);
    if (!memory) throw Error("the GPU has no free memory left", ErrorKind::out_of_memory);
    const Handle stream = create_stream(false);
    fill(stream.get(), memory.get(), 0, bytes);
    synchronize_stream(stream.get());
    return memory;
  }

  Handle create_stream(bool urgent) override {
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? -1 : 0),
               "cudaStreamCreate");
    return own(stream, cudaStreamDestroy);
  }
  void copy(void* stream, void* to, const void* from, size_t bytes) override {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)), "a copy");
  }
  void fill(void* stream, void* to, int byte, size_t bytes) override {
    check_cuda(cudaMemsetAsync(to, byte, bytes, as_stream(stream)), "a fill");
  }
  void wait(void* stream, void* event) override {
    check_cuda(cudaStreamWaitEvent(as_stream(stream), as_event(event)), "cudaStreamWaitEvent");
  }
  void synchronize_stream(void* stream) override {
    check_cuda(cudaStreamSynchronize(as_stream(stream)), "work on the GPU");
  }

  Handle create_event() override {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreate(&event), "cudaEventCreate");
    return own(event, cudaEventDestroy);
  }
  void record(void* event, void* stream) override {
    check_cuda(cudaEventRecord(as_event(event), as_stream(stream)), "cudaEventRecord");
  }
  void record_when_replayed(void* event, void* stream) override {
    check_cuda(
        cudaEventRecordWithFlags(as_event(event), as_stream(stream), cudaEventRecordExternal),
        "cudaEventRecord");
  }
  bool reached(void* event) override {
    const cudaError_t status = cudaEventQuery(as_event(event));
    if (status != cudaErrorNotReady) check_cuda(status, "work on the GPU");
    return status == cudaSuccess;
  }
  void synchronize_event(void* event) override {
    check_cuda(cudaEventSynchronize(as_event(event)), "work on the GPU");
  }
  double seconds_between(void* start, void* end) override {
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, as_event(start), as_event(end)),
               "cudaEventElapsedTime");
    return milliseconds * 1e-3;
  }

  Replay capture(Stream& stream, const std::function<void(Stream&)>& work) override {
    // Relaxed, because data threads keep copying and allocating while a step is captured.
    check_cuda(cudaStreamBeginCapture(cuda_stream(stream), cudaStreamCaptureModeRelaxed),
               "starting a CUDA graph");
    cudaGraph_t graph = nullptr;
    try {
      work(stream);
    } catch (...) {
      if (cudaStreamEndCapture(cuda_stream(stream), &graph) == cudaSuccess) cudaGraphDestroy(graph);
      cudaGetLastError();
      throw;
    }
    check_cuda(cudaStreamEndCapture(cuda_stream(stream), &graph), "capturing a CUDA graph");
    const std::shared_ptr<CUgraph_st> owned_graph(graph, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiate(&executable, graph, cudaGraphInstantiateFlagUseNodePriority),
               "instantiating a CUDA graph");
    return [owned = own(executable, cudaGraphExecDestroy)](Stream& on) {
      check_cuda(cudaGraphLaunch(owned.get(), cuda_stream(on)), "launching a CUDA graph");
    };
  }
};

}  // namespace

Backend& cuda_backend() {
  // Never destroyed: Buffers in other static objects need it when they are freed.
  static auto* instance = new CudaBackend;
  return *instance;
}

void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw Error(fmt::format("{} failed: {} (CUDA error {})", what, cudaGetErrorString(status),
                          static_cast<int>(status)),
              status == cudaErrorMemoryAllocation ? ErrorKind::out_of_memory : ErrorKind::device);
}

std::string obstacle_to_mma(const Device& device, DataType type) {
  if (type == DataType::f16) return "";
  if (device.architecture < 80) return "before Ampere, tensor cores take only f16";
  if (device.code_architecture >= 80) return "";
  return fmt::format(
      "this build has only sm_{} code for the GPU; add 80 to "
      "CORTADO_CUDA_ARCHITECTURES",
      device.code_architecture);
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  if (function == nullptr) {
    throw Error(fmt::format("the NVIDIA driver lacks {}; update it", name), ErrorKind::device);
  }
  return function;
}

}  // namespace cortado
