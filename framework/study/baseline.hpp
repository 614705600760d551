// Holding a benchmark to an earlier run of it.
#pragma once

#include "framework/study/records.hpp"

namespace cortado::framework {

struct Verdict {
  // In order of weight; each is also the command's exit status.
  enum Outcome { passed = 0, regressed = 1, incomparable = 2 };

  Outcome outcome = passed;
  const Benchmark* old = nullptr;     // null if there is none to compare with
  std::vector<std::string> findings;  // why it did not pass
  std::vector<std::string> moved;  // layers whose engines or times changed, the most slowed first
};

// `tolerance` is the share by which a step may be slower.
Verdict judge(const Benchmark& now, const BenchRun& baseline, double tolerance);

}  // namespace cortado::framework
