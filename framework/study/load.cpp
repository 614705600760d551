#include "framework/study/load.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <fstream>

namespace cortado::framework {
namespace {

double tick_seconds() { return 1.0 / static_cast<double>(sysconf(_SC_CLK_TCK)); }

}  // namespace

// proc(5) describes both kinds of file.
LoadMeter::Reading::Reading() {
  own = static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
  cpu_set_t usable = {};
  sched_getaffinity(0, sizeof(usable), &usable);
  std::ifstream all("/proc/stat");
  std::string line;
  std::getline(all, line);  // the sum over all cores
  while (std::getline(all, line)) {
    int core = 0;
    double user = 0, nice = 0, system = 0, stolen = 0;
    if (std::sscanf(line.c_str(), "cpu%d %lf %lf %lf %*f %*f %*f %*f %lf", &core, &user, &nice,
                    &system, &stolen) != 5 ||
        !CPU_ISSET(core, &usable))
      continue;
    others += (user + nice + system + stolen) * tick_seconds();
    ++cores;
  }
  others -= own;

  std::error_code ignored;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    double running = 0, waiting = 0;
    std::ifstream(thread.path() / "schedstat") >> running >> waiting;
    waited += waiting * 1e-9;
  }
}

double LoadMeter::load() const {
  // A busy neighbour shares caches, memory and often the core itself.
  constexpr double kSharing = 0.5;
  const Reading end;
  const double seconds = std::chrono::duration<double>(end.time - start_.time).count();
  const double others = std::max(end.others - start_.others - 2 * tick_seconds(), 0.0);
  // Its own threads may keep each other waiting, which is part of what is timed.
  const double displaced = std::min(end.waited - start_.waited, others);
  return std::max(displaced, kSharing * others / std::max(end.cores, 1)) / seconds;
}

double LoadMeter::waiting() const {
  const Reading end;
  return (end.waited - start_.waited) /
         std::chrono::duration<double>(end.time - start_.time).count();
}

}  // namespace cortado::framework
