#include "framework/log.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <mutex>

#include "data/warnings.hpp"

namespace cortado::framework {
namespace {

std::atomic<Severity> least_logged = [] {
  const char* level = std::getenv("GLOG_minloglevel");
  return static_cast<Severity>(level ? std::clamp(std::atoi(level), 0, 2) : 0);
}();

std::atomic<FILE*> log_file = nullptr;

std::mutex status_mutex;
std::string status_line;
constexpr const char* kEraseLine = "\r\033[K";

void write_line(Severity severity, const std::string& message, const std::source_location& caller) {
  if (severity < least_logged) return;
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  tm local{};
  localtime_r(&now.tv_sec, &local);
  const std::string_view path = caller.file_name();
  const std::string line =
      fmt::format("{}{:02}{:02} {:02}:{:02}:{:02}.{:06} {:5} {}:{}] {}\n",
                  severity == Severity::info ? 'I' : 'W', local.tm_mon + 1, local.tm_mday,
                  local.tm_hour, local.tm_min, local.tm_sec, now.tv_nsec / 1000, getpid(),
                  path.substr(path.rfind('/') + 1), caller.line(), message);
  const std::lock_guard lock(status_mutex);
  std::fputs((status_line.empty() ? line : kEraseLine + line + status_line).c_str(), stderr);
  if (FILE* file = log_file) {
    std::fputs(line.c_str(), file);
    std::fflush(file);
  }
}

[[maybe_unused]] const data::WarningHandler kReplacedHandler =
    data::set_warning_handler([](const std::string& message) { log_warning(message); });

}  // namespace

void log_info(const std::string& message, std::source_location caller) {
  write_line(Severity::info, message, caller);
}

void log_warning(const std::string& message, std::source_location caller) {
  write_line(Severity::warning, message, caller);
}

Severity set_log_level(Severity level) { return least_logged.exchange(level); }

bool log_is_interactive() {
  const char* terminal = std::getenv("TERM");
  return least_logged == Severity::info && isatty(STDERR_FILENO) != 0 &&
         (terminal == nullptr || std::strcmp(terminal, "dumb") != 0);
}

void set_status_line(const std::string& text) {
  const std::lock_guard lock(status_mutex);
  if (text.empty() && status_line.empty()) return;
  // A line that wraps could not be erased.
  winsize window{};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  status_line = text.substr(0, known ? window.ws_col - 1 : 79);
  std::fputs((kEraseLine + status_line).c_str(), stderr);
}

void copy_log_to(const std::string& folder) {
  const std::string name = fmt::format("cortado.log.INFO.{}.{}", std::time(nullptr), getpid());
  log_file = std::fopen((folder + "/" + name).c_str(), "w");
  if (log_file == nullptr) fail("cannot write a log in {}: {}", folder, std::strerror(errno));
  const std::string link = folder + "/cortado.INFO";
  unlink(link.c_str());
  if (symlink(name.c_str(), link.c_str()) != 0) log_warning("Cannot make the link " + link);
}

std::string format_bytes(size_t bytes) {
  if (bytes < (1 << 20)) return fmt::format("{:.1f} KiB", bytes / 0x1p10);
  if (bytes < (1 << 30)) return fmt::format("{:.1f} MiB", bytes / 0x1p20);
  return fmt::format("{:.2f} GiB", bytes / 0x1p30);
}

}  // namespace cortado::framework
