// A compiled step as a record.
#pragma once

#include "apps/cortado/study/commands.hpp"
#include "apps/cortado/study/records.hpp"
#include "apps/cortado/timed_step.hpp"

namespace cortado::app {

// The net and the options that the flags ask for.
struct Subject {
  explicit Subject(const StudyFlags& flags);

  std::string name() const;
  Config config() const;

  proto::NetParameter net;
  framework::RunOptions options;
};

// Compiles the step if need be. Throws if an engine that was asked for runs nothing.
StepRecord describe(const Subject& subject, TimedStep& step);

std::string hash_of(const std::string& bytes);

}  // namespace cortado::app
