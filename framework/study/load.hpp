// How much other processes disturb this one. A steady load slows every timing alike, so their
// spread does not show it.
#pragma once

#include <chrono>

namespace cortado::framework {

class LoadMeter {
 public:
  // Since the meter was made: a rough share by which others have slowed this process's threads.
  double load() const;
  // How long those threads have waited for a core together, as a share of the clock's time.
  double waiting() const;
  // What those threads have run for together, which others change far less than the clock's time.
  double cpu_seconds() const { return Reading().own - start_.own; }

 private:
  // In seconds, on the cores that this process may use.
  struct Reading {
    Reading();
    std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
    double own = 0;
    double others = 0;  // run by other processes, or taken by a hypervisor
    double waited = 0;  // by this one's threads, for a core
    int cores = 0;
  };
  Reading start_;
};

}  // namespace cortado::framework
