// Compiles generated kernels with NVRTC.
#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <mutex>

#include "cortado/require.hpp"
#include "formula/kernel_source.hpp"
#include "runtime/cache_directory.hpp"

namespace cortado::pointwise {
namespace {

void check(nvrtcResult status) {
  if (status == NVRTC_SUCCESS) return;
  throw Error(fmt::format("NVRTC failed: {}", nvrtcGetErrorString(status)), ErrorKind::device);
}

// One of the outputs of a program, all of which are fetched in the same two steps.
std::string fetch(nvrtcProgram program, nvrtcResult (*size_of_output)(nvrtcProgram, size_t*),
                  nvrtcResult (*output)(nvrtcProgram, char*)) {
  size_t size = 0;
  check(size_of_output(program, &size));
  std::string bytes(size, '\0');
  check(output(program, bytes.data()));
  return bytes;
}

bool is_known(int architecture) {
  int count = 0;
  check(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check(nvrtcGetSupportedArchs(known.data()));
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

}  // namespace

std::string compile(const KernelSource& source, int architecture) {
  const bool native = is_known(architecture);
  const std::string target = native ? fmt::format("-arch=sm_{}", architecture) : "-arch=compute_80";
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  const std::string key = fmt::format("NVRTC {}.{} {}\n{}", major, minor, target, source.text);
  if (std::optional<std::string> cached = read_cache("kernels", key)) return *cached;

  static std::once_flag once;
  std::call_once(once, load_builtins, major, minor);
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.text.c_str(), "formula.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program,
                                                                            nvrtcDestroyProgram);
  // --minimal leaves out the built-in headers for textures and device-side launches.
  const char* options[] = {target.c_str(), "--std=c++17", "--minimal", "--disable-warnings"};
  const nvrtcResult status = nvrtcCompileProgram(program, std::size(options), options);
  if (status != NVRTC_SUCCESS) {
    throw Error(fmt::format("NVRTC could not compile a {} kernel ({}): {}", source.name,
                            nvrtcGetErrorString(status),
                            fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str()),
                ErrorKind::device);
  }
  std::string code = native ? fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN)
                            : fetch(program, nvrtcGetPTXSize, nvrtcGetPTX);
  write_cache("kernels", key, code);
  return code;
}

}  // namespace cortado::pointwise
