// What tools outside the process can see of the library's calls.
#pragma once

#include <string>

#include "cortado/plan.hpp"

namespace cortado {

// If CORTADO_TRACE names a file, or is 1 for stderr, appends "<problem line> # <choice>" to it.
void trace_call(const Problem& problem, const Choice& choice);

// An NVTX range, which profilers show around the kernels launched within it.
class ProfilerRange {
 public:
  explicit ProfilerRange(const std::string& name);
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();
};

}  // namespace cortado
