// Log lines on stderr, behind the four-field prefix that Caffe's log parsers expect.
#pragma once

#include <source_location>
#include <string>

#include "cortado/require.hpp"

namespace cortado::framework {

using cortado::fail;
using cortado::require;
using cortado::within;

enum class Severity { info, warning, error };

void log_info(const std::string& message,
              std::source_location caller = std::source_location::current());
void log_warning(const std::string& message,
                 std::source_location caller = std::source_location::current());
// Lines below this are dropped. It starts at $GLOG_minloglevel, as in Caffe. Returns the old level.
Severity set_log_level(Severity level);

}  // namespace cortado::framework
