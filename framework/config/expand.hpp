// Variables, blocks and imports, which expand to plain Caffe text. See docs/reference/configs.md.
#pragma once

#include <string>
#include <vector>

#include "framework/config/overrides.hpp"
#include "framework/config/text.hpp"
#include "framework/proto/net.pb.h"

namespace cortado::framework {

struct Expansion {
  std::vector<Entry> entries;
  std::vector<Entry> written;  // before expanding, with the imports in place
  proto::NetRecipe variables;
  std::vector<std::string> from_training;  // the declarations that training's values changed

  // For a net that was written as these entries.
  proto::NetRecipe recipe(const std::vector<Entry>& net) const;
};

// Parses `text`, which came from `file`, and expands it. Variables that `overrides` leaves alone
// take their values from `trained`.
Expansion expand_config(const std::string& text, const std::string& file, Overrides& overrides,
                        const proto::NetRecipe& trained = {});
// `file` may also be the name of a shipped model.
std::string read_config_text(const std::string& file);

}  // namespace cortado::framework
