#include "opbench/timing.hpp"

#include <algorithm>
#include <vector>

#include "runtime/backend.hpp"
#include "runtime/numeric.hpp"

namespace cortado::opbench {

double time_once(const Call& call, Stream& stream) {
  Event start(stream.device());
  Event end(stream.device());
  start.record(stream);
  call(0, stream);
  end.record(stream);
  return end.seconds_since(start);
}

double time_replays(const Call& call, int copies, Stream& stream) {
  // A replay is long beside the gap between two graphs, and several of them give the median.
  constexpr double kReplaySeconds = 500e-6;
  const double total_seconds = stream.device().is_cuda() ? 3e-3 : 50e-3;
  const double rough = time_once(call, stream);
  if (rough > 10 * total_seconds) return rough;
  const int calls =
      round_up(static_cast<int>(std::clamp(kReplaySeconds / rough, 1.0, 24.0)), copies);
  const int replays = static_cast<int>(std::clamp(total_seconds / (calls * rough), 3.0, 15.0));

  const DeviceScope scope(stream.device());
  const Backend::Replay replay = scope->capture(stream, [&](Stream& on) {
    for (int i = 0; i < calls; ++i) call(i % copies, on);
  });
  std::vector<Event> events;
  for (int i = 0; i <= replays; ++i) events.emplace_back(stream.device());
  for (Event& event : events) {  // the first replay warms up, and keeps the device busy meanwhile
    replay(stream);
    event.record(stream);
  }
  std::vector<double> seconds(replays);
  for (int i = 0; i < replays; ++i) seconds[i] = events[i + 1].seconds_since(events[i]) / calls;
  std::ranges::sort(seconds);
  return seconds[replays / 2];
}

}  // namespace cortado::opbench
