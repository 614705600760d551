// Log lines on stderr, behind the four-field prefix that Caffe's log parsers expect.
#pragma once

#include <source_location>
#include <string>

#include "data/require.hpp"

namespace cortado::framework {

using data::fail;
using data::require;
using data::within;

enum class Severity { info, warning, error };

void log_info(const std::string& message,
              std::source_location caller = std::source_location::current());
void log_warning(const std::string& message,
                 std::source_location caller = std::source_location::current());
// Lines below this are dropped. It starts at $GLOG_minloglevel, as in Caffe. Returns the old level.
Severity set_log_level(Severity level);

// Internal, from here on.

// Whether stderr is a terminal that shows info lines.
bool log_is_interactive();
// Keeps this text below the log on such a terminal, until the next call. Empty text removes it.
void set_status_line(const std::string& text);

// Copies later lines to a new file in this folder, with the link cortado.INFO to it, as glog does.
void copy_log_to(const std::string& folder);

// Such as "1.5 GiB".
std::string format_bytes(size_t bytes);

}  // namespace cortado::framework
