// A recipe as the files that `cortado train` reads.
#pragma once

#include <map>

#include "framework/checkpoint/weights_file.hpp"
#include "framework/fit/recipe.hpp"

namespace cortado::framework {

constexpr const char* kFitSolver = "solver.prototxt";
constexpr const char* kFitLast = "last.caffemodel";
constexpr const char* kFitSnapshots = "snapshots";

// Their texts, by name. They refer to each other and to the run's files by ${here}.
std::map<std::string, std::string> config_files(const Recipe& recipe);

}  // namespace cortado::framework
