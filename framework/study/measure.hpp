// From settings to records: compiling a net's step, and timing it.
#pragma once

#include "framework/study/records.hpp"
#include "framework/study/settings.hpp"

namespace cortado::framework {

// The step as it would run, with the cost model's times. Allocates no tensor.
StepRecord plan_step(const StudySettings& settings);
// The same with measured times.
StepRecord profile_step(const StudySettings& settings);

// Named after the net.
Benchmark run_benchmark(const StudySettings& settings);

struct Ablation {
  std::string name;
  Config config;
  std::vector<Stage> stages;
};
Ablation run_ablation(const StudySettings& settings);

}  // namespace cortado::framework
