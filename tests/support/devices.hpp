// Runs a test on the CPU and on the GPU:
//
//   using Pool = OnEachDevice;
//   CORTADO_ON_EACH_DEVICE(Pool);
//   TEST_P(Pool, MatchesReference) { expect_matches_reference({problem}); }
//
// The instances are named Cpu/Pool.* and Gpu/Pool.*.
#pragma once

#include <gtest/gtest.h>

#include "cortado/device.hpp"
#include "verify/verify.hpp"

namespace cortado::test {

// With no GPU the GPU instance skips, or fails if CORTADO_REQUIRE_GPU=1.
class OnEachDevice : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override;
  const Device& device() const { return device_; }

  // Checks every engine against the reference, and that the problem's line parses back.
  void expect_matches_reference(const verify::Case& test_case) const;

 private:
  Device device_;
};

// Expects validation to throw a message that holds these words.
void expect_invalid(const Problem& problem, const std::string& words);

}  // namespace cortado::test

#define CORTADO_ON_GPU(Suite) \
  INSTANTIATE_TEST_SUITE_P(Gpu, Suite, testing::Values(cortado::DeviceKind::cuda))
#define CORTADO_ON_EACH_DEVICE(Suite)                                              \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, testing::Values(cortado::DeviceKind::cpu)); \
  CORTADO_ON_GPU(Suite)
