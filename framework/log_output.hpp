// Where log lines go besides stderr, and what else shares the terminal with them.
#pragma once

#include <cstddef>
#include <string>

#include "framework/log.hpp"

namespace cortado::framework {

// Drops log lines for as long as it lives.
class QuietLog {
 public:
  QuietLog() = default;
  QuietLog(const QuietLog&) = delete;
  QuietLog& operator=(const QuietLog&) = delete;
  ~QuietLog() { set_log_level(before_); }

 private:
  Severity before_ = set_log_level(Severity::error);
};

// Prints "cortado: " and the message as one line, in one write.
void report_failure(const std::string& message);

// Whether stderr is a terminal that shows info lines.
bool log_is_interactive();
// Keeps this text below the log on such a terminal, until the next call. Empty text removes it.
void set_status_line(const std::string& text);

// Copies later lines to a new file in this folder, with the link cortado.INFO to it, as glog does.
void copy_log_to(const std::string& folder);
// Throws if a line could not be written to that file, or to a file that stderr leads to.
void require_whole_log();

// Such as "1.5 GiB".
std::string format_bytes(size_t bytes);

}  // namespace cortado::framework
