// One HTML page for training runs, a step, or both. The drawing is in page/.
#pragma once

#include <map>
#include <string>

#include "framework/study/curves.hpp"
#include "framework/study/records.hpp"

namespace cortado::framework {

// From a training log or a file of metrics. Throws if it holds no curve.
Curves read_curves(const std::string& path);

// `step` may be null.
std::string report_page(const StepRecord* step, const std::map<std::string, Curves>& runs);

}  // namespace cortado::framework
