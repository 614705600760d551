// One HTML page for any of training runs, their results and a step. The drawing is in page/.
#pragma once

#include <map>
#include <string>

#include "framework/infer/results.hpp"
#include "framework/study/curves.hpp"
#include "framework/study/records.hpp"

namespace cortado::framework {

// From a training log or a file of metrics. Throws if it holds no curve.
Curves read_curves(const std::string& path);

constexpr int kMistakesInReport = 24;

// `step` and `results` may be null.
std::string report_page(const StepRecord* step, const std::map<std::string, Curves>& runs,
                        const Results* results);

}  // namespace cortado::framework
