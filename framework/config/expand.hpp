// Variables, blocks and imports, which expand to plain Caffe text. See docs/configs.md.
#pragma once

#include <string>
#include <vector>

#include "framework/config/overrides.hpp"
#include "framework/config/text.hpp"

namespace cortado::framework {

// Parses `text`, which came from `file`, and expands it.
std::vector<Entry> expand_config(const std::string& text, const std::string& file,
                                 Overrides& overrides);
std::vector<Entry> read_config(const std::string& file, Overrides& overrides);

}  // namespace cortado::framework
