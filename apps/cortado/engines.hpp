// The names that -engine and -against take.
#pragma once

#include <string>

namespace cortado::app {

// For a list such as "sm90,conv1=general". The graph passes over a preference that it cannot
// follow, and so would pass over a misspelt one.
void require_engines(const std::string& list);

}  // namespace cortado::app
