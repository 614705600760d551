// The parsers that are ours, each behind one function for a fuzzer.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace cortado::fuzz {

// Both functions write files in the working directory.
struct Target {
  // Returns, or throws Error. Anything else is a bug.
  void (*parse)(const std::string& bytes);
  // Inputs that it accepts.
  std::vector<std::string> (*seeds)();
};

const std::map<std::string, Target>& targets();

}  // namespace cortado::fuzz
