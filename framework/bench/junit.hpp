// Verdicts as the test results that CI services show.
#pragma once

#include "framework/bench/verdict.hpp"

namespace cortado::framework {

// A regression is a failure, and any other verdict but a pass an error. With no verdicts, all pass.
std::string junit_xml(const BenchRun& run, std::vector<Verdict> verdicts);

}  // namespace cortado::framework
