#include "runtime/parallel.hpp"

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "cortado/require.hpp"
#include "runtime/cpu_team.hpp"

namespace cortado {
namespace {

CpuIsa widest_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return CpuIsa::avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return CpuIsa::avx2;
#endif
  return CpuIsa::portable;
}

CpuIsa allowed_isa() {
  const char* setting = std::getenv("CORTADO_CPU_ISA");
  const std::string_view name = setting == nullptr ? "" : setting;
  if (name == "portable") return CpuIsa::portable;
  if (name == "avx2") return CpuIsa::avx2;
  require(name.empty() || name == "avx512",
          "CORTADO_CPU_ISA is '{}'; set it to portable, avx2 or avx512", name);
  return CpuIsa::avx512;
}

}  // namespace

int cpu_threads() { return omp_get_max_threads(); }

CpuIsa cpu_isa() { return std::min(widest_isa(), allowed_isa()); }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= 0) return;
  const int64_t runs = std::min<int64_t>(cpu_threads(), count / std::max<int64_t>(grain, 1));
  if (runs <= 1) return body(0, count);
  const auto start = [&](int64_t run) { return count / runs * run + std::min(run, count % runs); };
  run_parts(static_cast<int>(runs), [&](int run) { body(start(run), start(run + 1)); });
}

}  // namespace cortado
