#include "plan/trace.hpp"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cortado/require.hpp"
#include "runtime/build_config.hpp"

#if CORTADO_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace cortado {
namespace {

std::FILE* open_trace() {
  const char* setting = std::getenv("CORTADO_TRACE");
  const std::string where = setting == nullptr ? "" : setting;
  if (where.empty() || where == "0") return nullptr;
  if (where == "1") return stderr;
  std::FILE* file = std::fopen(where.c_str(), "a");
  if (file == nullptr) {
    fail("cannot write the trace to {}: {}; change or unset CORTADO_TRACE", where,
         std::strerror(errno));
  }
  return file;
}

}  // namespace

void trace_call(const Problem& problem, const Choice& choice) {
  static std::FILE* const kFile = open_trace();
  if (kFile == nullptr) return;
  std::fputs((problem.to_string() + " # " + choice.name() + "\n").c_str(), kFile);
  std::fflush(kFile);
}

#if CORTADO_WITH_CUDA
ProfilerRange::ProfilerRange(const std::string& name) { nvtxRangePushA(name.c_str()); }
ProfilerRange::~ProfilerRange() { nvtxRangePop(); }
#else
ProfilerRange::ProfilerRange(const std::string& /*name*/) {}
ProfilerRange::~ProfilerRange() = default;
#endif

}  // namespace cortado
