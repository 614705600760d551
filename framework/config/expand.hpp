// Variables, blocks and imports, which expand to plain Caffe text. See docs/configs.md.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "framework/config/text.hpp"

namespace cortado::framework {

// Values from the command line for the variables of every file that is read with them.
struct Overrides {
  std::map<std::string, std::string> values;
  std::set<std::string> declared;  // the variables that those files have

  // Throws if a value is for none of them.
  void require_all_used() const;
};

// Parses `text`, which came from `file`, and expands it.
std::vector<Entry> expand_config(const std::string& text, const std::string& file,
                                 Overrides& overrides);
std::vector<Entry> read_config(const std::string& file, Overrides& overrides);

}  // namespace cortado::framework
