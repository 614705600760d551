// Random problems on every engine that accepts them. CORTADO_CONV_SWEEP sets how many there are in
// all, and CORTADO_CONV_SWEEP_SEED the first seed. The parts are separate tests, so that they can
// run side by side.
#include <cstdlib>
#include <iostream>

#include "primitives/conv/random_problems.hpp"
#include "support/devices.hpp"

namespace cortado::test {
namespace {

constexpr int kParts = 16;

uint64_t environment_number(const char* name, uint64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : fallback;
}

class ConvSweep : public OnEachDevice {
 protected:
  void run_part(int part) const {
    const uint64_t first = environment_number("CORTADO_CONV_SWEEP_SEED", 1);
    const uint64_t count = environment_number("CORTADO_CONV_SWEEP", device().is_cuda() ? 480 : 240);
    const double most_products = device().is_cuda() ? 4e7 : 4e6;
    std::map<std::string, int> ran;
    for (uint64_t seed = first + part; seed < first + count; seed += kParts) {
      const verify::Case test_case = random_conv_case(seed, most_products);
      for (const std::string& fault : verify::check_all_engines(test_case, device(), &ran)) {
        ADD_FAILURE() << "seed " << seed << ": " << fault;
      }
      const std::string line = test_case.problem.to_string();
      EXPECT_EQ(Problem::parse(line).to_string(), line);
    }
    for (const auto& [engine, runs] : ran) std::cout << engine << ": " << runs << " runs\n";
  }
};
CORTADO_ON_EACH_DEVICE(ConvSweep);

// As on an L4 or an RTX card. A launch that asks for more than this limit fails on any GPU.
TEST_P(ConvSweep, WithLittleSharedMemory) {
  if (device().code_architecture < 80) GTEST_SKIP() << "needs code for Ampere or later";
  Device small = device();
  small.shared_bytes = Device::described("l4").shared_bytes;
  int runs = 0;
  for (uint64_t seed = 1; seed <= 150; ++seed) {
    const verify::Case test_case = random_conv_case(seed, 4e7);
    verify::Trial trial(test_case, small);
    for (const Choice& choice : list_choices(test_case.problem, small)) {
      if (!choice.declined.empty() || (choice.engine != "sm80" && choice.engine != "direct"))
        continue;
      EXPECT_EQ(trial.run(Plan(test_case.problem, small, {.engine = choice.name()})), "")
          << "seed " << seed << " on " << choice.name();
      ++runs;
    }
  }
  EXPECT_GT(runs, 150);
}

// clang-format off
#define CORTADO_PART(part) TEST_P(ConvSweep, Part##part) { run_part(part); }
CORTADO_PART(0) CORTADO_PART(1) CORTADO_PART(2) CORTADO_PART(3)
CORTADO_PART(4) CORTADO_PART(5) CORTADO_PART(6) CORTADO_PART(7)
CORTADO_PART(8) CORTADO_PART(9) CORTADO_PART(10) CORTADO_PART(11)
CORTADO_PART(12) CORTADO_PART(13) CORTADO_PART(14) CORTADO_PART(15)
// clang-format on

}  // namespace
}  // namespace cortado::test
