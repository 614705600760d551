// From flags to records: compiling a net's step, and timing it.
#pragma once

#include "apps/cortado/study/commands.hpp"
#include "apps/cortado/study/records.hpp"

namespace cortado::app {

// The step as it would run, with the cost model's times. Allocates no tensor.
StepRecord plan_step(const StudyFlags& flags);
// The same with measured times.
StepRecord profile_step(const StudyFlags& flags);

// Named after the net.
Benchmark run_benchmark(const StudyFlags& flags);

struct Ablation {
  std::string name;
  Config config;
  std::vector<Stage> stages;
};
Ablation run_ablation(const StudyFlags& flags);

}  // namespace cortado::app
