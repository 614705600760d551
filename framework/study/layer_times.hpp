// Each layer's share of a step, and then the step as it really runs, in the lines of Caffe's
// `time`.
#pragma once

#include "cortado/graph.hpp"
#include "framework/study/settings.hpp"

namespace cortado::framework {

struct TimedLaunches {
  Device device;
  std::vector<Step> steps;
  std::vector<double> seconds;  // of each
};

TimedLaunches log_layer_times(const StudySettings& settings, int iterations);

}  // namespace cortado::framework
