// Values from the command line for the variables of every file that is read with them.
#pragma once

#include <map>
#include <set>
#include <string>

namespace cortado::framework {

struct Overrides {
  std::map<std::string, std::string> values;
  std::set<std::string> declared;  // the variables that those files have

  // Throws if a value is for none of them.
  void require_all_used() const;
};

}  // namespace cortado::framework
