// The subcommand that turns weights from one format into another.
#pragma once

#include "apps/cortado/commands.hpp"

namespace cortado::app {

// The arguments are the net, the weights to read, and the file to write.
void convert_weights(const ToolFlags& flags);

}  // namespace cortado::app
