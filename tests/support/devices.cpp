#include "support/devices.hpp"

#include "cortado/error.hpp"
#include "support/gpu.hpp"

namespace cortado::test {

void OnEachDevice::SetUp() {
  if (GetParam() == DeviceKind::cpu) {
    device_ = Device::cpu();
    return;
  }
  need_gpu();
  if (!IsSkipped() && !HasFatalFailure()) device_ = Device::cuda();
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
