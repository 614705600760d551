// One step on two back ends or precisions, compared layer by layer.
//
// Rounding errors grow from layer to layer, so a fixed limit would blame the depth of the net. A
// layer parts the two sides if its result is much further apart than what it was given.
#pragma once

#include "framework/study/records.hpp"
#include "framework/study/settings.hpp"

namespace cortado::framework {

struct Distance {
  std::string layer;
  std::string result;   // such as "forward" or "parameter gradients"
  double distance = 0;  // infinite if only one side is finite
  double limit = 0;

  bool parts() const;
  // A limit of 1 would pass a tensor of zeros.
  bool judged() const { return parts() || limit < 1; }
};

struct StepComparison {
  std::string name;
  Config config, against;
  std::vector<Distance> distances;
};

// The other side: the CPU in fp32 with no fusion, but for the device, precision or engines that
// `against` lists.
RunSettings reference_settings(const RunSettings& own, const std::string& against);

// With `limit`, that holds for every layer.
StepComparison compare_step(const StudySettings& settings, const RunSettings& reference,
                            std::optional<double> limit);

}  // namespace cortado::framework
