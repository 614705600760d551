// commit.cmake defines it at each build.
#pragma once

namespace cortado::app {

// As `git describe` gives it, or "unknown" outside a checkout.
extern const char* const kCommit;

}  // namespace cortado::app
