#include "framework/distributed/watchdog.hpp"

#include <cstdlib>

#include "framework/log_output.hpp"

namespace cortado::framework {

void Watchdog::guard(const char* purpose, const std::function<void()>& call) {
  ticks_ = 0;
  purpose_ = purpose;
  call();
  purpose_ = nullptr;
}

// It counts ticks instead of reading a clock, so that a suspended job survives its resumption.
void Watchdog::watch(const std::stop_token& stop) {
  constexpr int64_t kTicksPerSecond = 10;
  while (!stop.stop_requested()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1000 / kTicksPerSecond));
    const char* purpose = purpose_;
    if (purpose == nullptr || ++ticks_ <= seconds_ * kTicksPerSecond) continue;
    const int rank = rank_;
    report_failure(
        fmt::format("{} waited {} s for the others to {}, so one of them is dead or stuck; if it "
                    "is only slow, raise -rank_timeout",
                    rank < 0 ? "a rank" : fmt::format("rank {}", rank), seconds_, purpose));
    std::_Exit(1);
  }
}

}  // namespace cortado::framework
