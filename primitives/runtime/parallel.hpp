// The CPU engines' threads. OMP_NUM_THREADS sets how many there are.
#pragma once

#include <cstdint>
#include <functional>

namespace cortado {

int cpu_threads();

// Cuts [0, count) into at most one run a thread, each at least `grain` long, and calls
// body(first, end) on them at once. An exception in a body reaches the caller.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// The widest vectors that this processor has. CORTADO_CPU_ISA=portable|avx2|avx512 lowers it.
enum class CpuIsa { portable, avx2, avx512 };
CpuIsa cpu_isa();

// Compiles a plain loop for each instruction set, and picks one when the program loads.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define CORTADO_VECTORIZED \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define CORTADO_VECTORIZED
#endif

}  // namespace cortado
