// libFuzzer's entry points, for the target that CORTADO_FUZZ names. tests/fuzz/run calls it.
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "cortado/error.hpp"
#include "tests/fuzz/targets.hpp"

namespace {

using cortado::fuzz::Target;
using cortado::fuzz::targets;

const Target* target = nullptr;

}  // namespace

// Writes the seeds into the folder "corpus". Without a target's name, it lists the names.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  const char* wanted = std::getenv("CORTADO_FUZZ");
  if (wanted == nullptr || !targets().contains(wanted)) {
    for (const auto& entry : targets()) std::cout << entry.first << '\n';
    std::exit(wanted == nullptr ? 0 : 2);
  }
  target = &targets().at(wanted);
  std::filesystem::create_directory("corpus");
  int number = 0;
  for (const std::string& seed : target->seeds()) {
    std::ofstream("corpus/seed" + std::to_string(number++), std::ios::binary) << seed;
  }
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  try {
    target->parse({bytes, bytes + size});
  } catch (const cortado::Error&) {
    return 0;  // a refusal with a message
  }
  return 0;
}
