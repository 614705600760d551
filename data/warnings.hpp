// How readers tell of what they left out. They have no log of their own.
#pragma once

#include <string>

namespace cortado::data {

using WarningHandler = void (*)(const std::string& message);

// Any thread may call this. Until a handler is set, messages go to stderr.
void warn(const std::string& message);
// Returns the handler that it replaces.
WarningHandler set_warning_handler(WarningHandler handler);

}  // namespace cortado::data
