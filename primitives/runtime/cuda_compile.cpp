// Compiles generated kernels with NVRTC.
#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <semaphore>
#include <tuple>

#include "cortado/require.hpp"
#include "cuda/host.hpp"
#include "runtime/cache_directory.hpp"
#include "runtime/kernel_headers.hpp"
#include "runtime/kernel_text.hpp"
#include "runtime/parallel.hpp"

namespace cortado {
namespace {

void check_nvrtc(nvrtcResult status) {
  if (status == NVRTC_SUCCESS) return;
  throw Error(fmt::format("NVRTC failed: {}", nvrtcGetErrorString(status)), ErrorKind::device);
}

// One of the outputs of a program, all of which are fetched in the same two steps.
std::string fetch(nvrtcProgram program, nvrtcResult (*size_of_output)(nvrtcProgram, size_t*),
                  nvrtcResult (*output)(nvrtcProgram, char*)) {
  size_t size = 0;
  check_nvrtc(size_of_output(program, &size));
  std::string bytes(size, '\0');
  check_nvrtc(output(program, bytes.data()));
  return bytes;
}

bool is_known(int architecture) {
  int count = 0;
  check_nvrtc(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check_nvrtc(nvrtcGetSupportedArchs(known.data()));
  return std::ranges::count(known, architecture) > 0;
}

// NVRTC opens this library by its bare name, and that search does not use the RUNPATH that found
// NVRTC itself. A library that is already loaded answers to its name, so load the one beside NVRTC.
void load_builtins(int major, int minor) {
  Dl_info nvrtc{};
  // A string of its own, since a function's address may be that of a stub in this program.
  if (dladdr(nvrtcGetErrorString(NVRTC_SUCCESS), &nvrtc) == 0) return;
  std::error_code error;
  const auto folder = std::filesystem::canonical(nvrtc.dli_fname, error).parent_path();
  // If it is elsewhere, NVRTC's own search may still find it.
  dlopen((folder / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor)).c_str(), RTLD_NOW);
}

int current_architecture() {
  int index = 0;
  int major = 0;
  int minor = 0;
  check_cuda(cudaGetDevice(&index), "cudaGetDevice");
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index);
  return 10 * major + minor;
}

// Machine code if it is `native`, and otherwise PTX, which the driver compiles for any later card.
CompiledKernel compile_for(const KernelText& kernel, int architecture, bool native) {
  if (!is_known(architecture)) return compile_for(kernel, 80, false);
  const std::string target =
      native ? fmt::format("-arch=sm_{}{}", architecture, architecture == 90 ? "a" : "")
             : fmt::format("-arch=compute_{}", architecture);
  int major = 0;
  int minor = 0;
  check_nvrtc(nvrtcVersion(&major, &minor));
  const std::string key = fmt::format("NVRTC {}.{} {} headers {}\n{}\n{}", major, minor, target,
                                      kKernelHeadersHash, kernel.name, kernel.text);
  if (const std::optional<std::string> cached = read_cache("kernels", key)) {
    const size_t end = cached->find('\n');
    return {cached->substr(0, end), cached->substr(end + 1)};
  }

  static std::once_flag once;
  std::call_once(once, load_builtins, major, minor);
  static std::counting_semaphore<> cores(cpu_threads());
  cores.acquire();
  const std::shared_ptr<void> core(nullptr, [](void* /*nothing*/) { cores.release(); });
  nvrtcProgram program = nullptr;
  check_nvrtc(nvrtcCreateProgram(&program, kernel.text.c_str(), "generated.cu",
                                 std::size(kKernelHeaderNames), kKernelHeaderTexts,
                                 kKernelHeaderNames));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program,
                                                                            nvrtcDestroyProgram);
  check_nvrtc(nvrtcAddNameExpression(program, kernel.name.c_str()));
  // --minimal leaves out the built-in headers for textures and device-side launches.
  const char* options[] = {target.c_str(), "--std=c++20", "--minimal", "--disable-warnings",
                           "--device-as-default-execution-space"};
  const nvrtcResult status = nvrtcCompileProgram(program, std::size(options), options);
  if (status != NVRTC_SUCCESS) {
    throw Error(
        fmt::format("NVRTC could not compile {} ({}): {}", kernel.name, nvrtcGetErrorString(status),
                    fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str()),
        ErrorKind::device);
  }
  const char* symbol = nullptr;
  check_nvrtc(nvrtcGetLoweredName(program, kernel.name.c_str(), &symbol));
  CompiledKernel compiled{symbol, native ? fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN)
                                         : fetch(program, nvrtcGetPTXSize, nvrtcGetPTX)};
  write_cache("kernels", key, compiled.symbol + "\n" + compiled.code);
  return compiled;
}

}  // namespace

CompiledKernel compile(const KernelText& kernel, int architecture) {
  return compile_for(kernel, architecture, true);
}

const void* load_kernel(const KernelText& kernel, int architecture) {
  struct Entry {
    std::mutex mutex;         // its own, so that different kernels can be compiled at once
    CompiledKernel compiled;  // the driver may read it again for each GPU
    cudaKernel_t kernel = nullptr;
  };
  static std::mutex mutex;
  static std::map<std::tuple<int, bool, std::string>, Entry> entries;
  const bool native = architecture == current_architecture();  // unless the GPU is limited
  std::unique_lock lock(mutex);
  Entry& entry = entries[{architecture, native, kernel.name + kernel.text}];
  lock.unlock();

  const std::lock_guard entry_lock(entry.mutex);
  if (entry.kernel == nullptr) {
    entry.compiled = compile_for(kernel, architecture, native);
    cudaLibrary_t library = nullptr;
    check_cuda(cudaLibraryLoadData(&library, entry.compiled.code.data(), nullptr, nullptr, 0,
                                   nullptr, nullptr, 0),
               "loading a generated kernel");
    check_cuda(cudaLibraryGetKernel(&entry.kernel, library, entry.compiled.symbol.c_str()),
               "finding a generated kernel");
  }
  // Puts it on the current GPU now, rather than in the middle of its first launch.
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, static_cast<const void*>(entry.kernel)),
             "loading a generated kernel");
  return entry.kernel;
}

}  // namespace cortado
