#include "opbench/isolate.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cortado/require.hpp"

namespace cortado::opbench {
namespace {

void send(const Json& message, FILE* pipe) {
  fmt::print(pipe, "{}\n", message.dump(-1, ' ', false, Json::error_handler_t::replace));
  std::fflush(pipe);
}

// Sends a line that names the device or says why there is none, and then a line for each entry.
[[noreturn]] void run_child(const std::vector<Entry>& entries, size_t first,
                            const MeasureOptions& options,
                            const std::function<Device()>& open_device, FILE* pipe) {
  std::signal(SIGPIPE, SIG_DFL);  // so that it ends if its parent has
  std::optional<Stream> stream;
  try {
    stream.emplace(open_device());
    send({{"device", stream->device().name}}, pipe);
  } catch (const std::exception& error) {
    send({{"no_device", error.what()}}, pipe);
  }
  bool usable = stream.has_value();
  for (size_t i = first; usable && i < entries.size(); ++i) {
    Json row = start_row(entries[i]);
    try {
      measure(entries[i], options, *stream, row);
    } catch (const Error& error) {
      row["error"] = error.what();
      usable = error.kind() != ErrorKind::device;
    } catch (const std::exception& error) {
      row["error"] = error.what();
    }
    send(row, pipe);
  }
  std::exit(0);  // not _exit: profilers and sanitizers write their reports on the way out
}

std::optional<Json> receive(FILE* pipe) {
  std::string line;
  for (int c = std::fgetc(pipe); c != '\n'; c = std::fgetc(pipe)) {
    if (c == EOF) return std::nullopt;
    line.push_back(static_cast<char>(c));
  }
  return Json::parse(line);
}

}  // namespace

void measure_isolated(const std::vector<Entry>& entries, const MeasureOptions& options,
                      const std::function<Device()>& open_device,
                      const std::function<void(const std::string& name)>& on_device,
                      const std::function<void(const Json& row)>& on_row) {
  for (size_t next = 0; next < entries.size();) {
    const size_t first = next;
    int ends[2];
    std::fflush(nullptr);  // or the child would print what is buffered again
    const pid_t child = pipe(ends) == 0 ? fork() : -1;
    require(child >= 0, "cannot start a process: {}", std::strerror(errno));
    close(ends[child == 0 ? 0 : 1]);
    if (child == 0) run_child(entries, first, options, open_device, fdopen(ends[1], "w"));

    const std::unique_ptr<FILE, int (*)(FILE*)> messages(fdopen(ends[0], "r"), std::fclose);
    while (const std::optional<Json> message = receive(messages.get())) {
      if (message->contains("no_device")) throw Error(message->value("no_device", ""));
      if (message->contains("device")) {
        if (first == 0) on_device(message->value("device", ""));
      } else {
        on_row(*message);
        ++next;
      }
    }
    int status = 0;
    waitpid(child, &status, 0);
    if (next < entries.size() && (status != 0 || next == first)) {
      Json row = start_row(entries[next++]);
      row["error"] = WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "its process ended early";
      on_row(row);
    }
  }
}

}  // namespace cortado::opbench
