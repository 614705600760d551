// A compiled step as a record.
#pragma once

#include "framework/infer/read_source.hpp"
#include "framework/study/records.hpp"
#include "framework/study/settings.hpp"
#include "framework/study/timed_step.hpp"

namespace cortado::framework {

// The net and the options that the settings ask for.
struct Subject {
  explicit Subject(const StudySettings& settings);
  Subject(const Subject&) = delete;
  Subject& operator=(const Subject&) = delete;

  std::string name() const;
  Config config() const;

  ReadSource source;
  proto::NetParameter& net = source.config;
  RunOptions options;
};

// Compiles the step if need be. Throws if an engine that was asked for runs nothing.
StepRecord describe(const Subject& subject, TimedStep& step);

std::string hash_of(const std::string& bytes);

}  // namespace cortado::framework
