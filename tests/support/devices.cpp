#include "support/devices.hpp"

#include <cstdlib>

#include "cortado/error.hpp"

namespace cortado::test {

void OnEachDevice::SetUp() {
  if (GetParam() == DeviceKind::cpu) {
    device_ = Device::cpu();
    return;
  }
  static const std::string kObstacle = why_no_cuda();
  if (kObstacle.empty()) {
    device_ = Device::cuda();
    return;
  }
  const char* required = std::getenv("CORTADO_REQUIRE_GPU");
  if (required != nullptr && std::string(required) == "1") FAIL() << kObstacle;
  GTEST_SKIP() << kObstacle;
}

void OnEachDevice::expect_matches_reference(const verify::Case& test_case) const {
  for (const std::string& fault : verify::check_all_engines(test_case, device())) {
    ADD_FAILURE() << fault;
  }
  const std::string line = test_case.problem.to_string();
  EXPECT_EQ(Problem::parse(line).to_string(), line);
}

void expect_invalid(const Problem& problem, const std::string& words) {
  try {
    problem.validate();
    ADD_FAILURE() << "accepted: " << problem.to_string();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::invalid);
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos)
        << "'" << error.what() << "' lacks '" << words << "'";
  }
}

}  // namespace cortado::test
