// For the SetUp() of a test that needs a GPU.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "cortado/device.hpp"

namespace cortado::test {

// With no GPU the test skips, or fails if CORTADO_REQUIRE_GPU=1.
inline void need_gpu() {
  // Tests compare the plans and bits of several graphs, which only the cost model makes alike.
  setenv("CORTADO_NO_TIMING", "1", /*replace=*/0);
  static const std::string kObstacle = why_no_cuda();
  if (kObstacle.empty()) return;
  const char* required = std::getenv("CORTADO_REQUIRE_GPU");
  if (required != nullptr && std::string(required) == "1") FAIL() << kObstacle;
  GTEST_SKIP() << kObstacle;
}

}  // namespace cortado::test
