#include "framework/study/records.hpp"

#include <fmt/core.h>

#include <cmath>

#include "framework/quoting.hpp"

namespace cortado::framework {
namespace {

void add(Share& share, const Launch& launch) {
  ++share.launches;
  share.seconds += launch.seconds;
  share.floor_seconds += launch.floor_seconds;
}

}  // namespace

Shares shares_by_layer(const std::vector<Launch>& launches) {
  Shares shares;
  for (const Launch& launch : launches) {
    Share& share = shares[launch.labels[0]];
    add(share, launch);
    share.engines += fmt::format("{}{} {}", share.engines.empty() ? "" : ", ", launch.primitive,
                                 launch.choice.name());
  }
  return shares;
}

Shares shares_by_primitive(const std::vector<Launch>& launches) {
  Shares shares;
  for (const Launch& launch : launches) add(shares[launch.primitive], launch);
  return shares;
}

std::vector<size_t> live_bytes(const StepRecord& step) {
  std::vector<size_t> bytes(step.launches.size());
  for (const Placement& placement : step.placements) {
    for (int i = placement.first_step; i <= placement.last_step; ++i) bytes[i] += placement.bytes;
  }
  return bytes;
}

std::string format_seconds(double seconds) {
  if (std::abs(seconds) < 1e-3) return fmt::format("{:.1f} us", seconds * 1e6);
  return fmt::format("{:.2f} ms", seconds * 1e3);
}

std::string title_of(const std::string& name, const Config& config) {
  return fmt::format("{}: a {}{} in {} on {}", printable(name),
                     config.phase == "TEST" ? "forward pass" : "training step",
                     config.batch > 0 ? fmt::format(" at batch {}", config.batch) : "",
                     config.precision, config.device);
}

}  // namespace cortado::framework
