// The subcommands that study a step and guard its speed. Each returns its exit status, or throws
// Error.
#pragma once

#include "apps/cortado/commands.hpp"

namespace cortado::app {

struct StudyFlags : framework::StudySettings {
  std::string json;  // a file, or "-" for stdout in place of the text
  std::optional<double> tolerance;
  // explain
  std::string layer;
  bool summary = false;
  // profile
  std::string trace;
  // check and bench
  std::string against;
  // report
  std::vector<std::string> logs;
  std::string data;
  std::string part;
  std::string out = "report.html";
  // bench
  std::string suite;
  std::string only;
  std::string baseline;
  int rounds = 60;
  std::string markdown;
  std::string junit;
};

int explain(const StudyFlags& flags);
int profile(const StudyFlags& flags);
int check(const StudyFlags& flags);
int report(const StudyFlags& flags);
int ablate(const StudyFlags& flags);
int bench(const StudyFlags& flags);

}  // namespace cortado::app
