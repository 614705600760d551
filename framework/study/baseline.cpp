#include "framework/study/baseline.hpp"

#include <algorithm>
#include <cmath>

#include "framework/log_output.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {

namespace {

constexpr double kNoiseDeviations = 3;
// Memory is planned, not measured, so it needs only room for the odd small buffer.
constexpr double kMemoryTolerance = 0.01;
constexpr size_t kMostMoved = 10;

std::vector<std::string> differences(const Config& old, const Config& now) {
  std::vector<std::string> found;
  const auto compare = [&](const char* what, const auto& before, const auto& after) {
    if (before != after)
      found.push_back(fmt::format("the baseline's {} is {}, not {}", what, before, after));
  };
  compare("device", old.device, now.device);
  compare("precision", old.precision, now.precision);
  compare("phase", old.phase, now.phase);
  compare("batch", old.batch, now.batch);
  compare("memory limit", old.memory_limit, now.memory_limit);
  compare("rate", old.rate, now.rate);
  if (!found.empty()) return found;  // these change the hashes too
  if (old.net_hash != now.net_hash) return {"the baseline's net has other layers or settings"};
  if (old.data_hash != now.data_hash) return {"the baseline's first batch held other data"};
  return {};
}

// The entry that ran the same thing, whatever its name; failing that, the one that was meant to.
const Benchmark* counterpart(const Benchmark& now, const std::vector<Benchmark>& all) {
  const auto likeness = [&](const Benchmark& old) {
    return 2 * (old.config == now.config) + (old.name == now.name);
  };
  const auto best = std::ranges::max_element(all, {}, likeness);
  return best != all.end() && (likeness(*best) > 0 || all.size() == 1) ? &*best : nullptr;
}

// Of the median, which for normal noise is this much less sure than the mean.
double standard_error(const Benchmark& run) {
  constexpr double kMedianFactor = 1.253;
  return kMedianFactor * run.spread / std::sqrt(std::max<size_t>(run.windows.size(), 1));
}

// Another order of sums moves a loss by a few units of the precision. It also flips ReLUs that were
// near 0, and each update magnifies that: what MobileNetV2 gains at batch 4 differs by 6% between
// two sound CPU engines, even in fp32.
double loss_rounding(const Benchmark& old, double loss) {
  const std::string& precision = old.config.precision;
  const double unit = precision == "fp32" ? 0x1p-16 : precision == "bf16" ? 0x1p-8 : 0x1p-11;
  return 2 * unit * std::max(std::abs(old.first_loss), 1.0) +
         (precision == "bf16" ? 0.25 : 0.1) * std::abs(old.first_loss - loss);
}

std::vector<std::string> moved_layers(const Benchmark& old, const Benchmark& now, bool times_too) {
  Shares before = old.layers, after = now.layers;
  for (const auto& [label, share] : old.layers) after[label];
  std::vector<std::pair<double, std::string>> moved;
  for (const auto& [label, is] : after) {
    const Share& was = before[label];
    const double change = is.seconds - was.seconds;
    const bool slowed = times_too && change > std::max(0.1 * was.seconds, 0.002 * old.seconds);
    if (!slowed && was.engines == is.engines) continue;
    std::string text =
        fmt::format("{}: {} -> {}", label, format_seconds(was.seconds), format_seconds(is.seconds));
    const auto engines = [](const Share& share) {
      return share.launches > 0 ? share.engines : "no launch";
    };
    if (was.engines != is.engines)
      text += fmt::format("; was {}; now {}", engines(was), engines(is));
    moved.emplace_back(change, text);
  }
  std::ranges::sort(moved, std::greater());
  std::vector<std::string> lines;
  for (size_t i = 0; i < std::min(moved.size(), kMostMoved); ++i) lines.push_back(moved[i].second);
  if (moved.size() > kMostMoved)
    lines.push_back(fmt::format("and {} more", moved.size() - kMostMoved));
  return lines;
}

}  // namespace

Verdict judge(const Benchmark& now, const BenchRun& baseline, double tolerance) {
  const Benchmark* found = counterpart(now, baseline.benchmarks);
  if (found == nullptr) {
    std::vector<std::string> names;
    for (const Benchmark& other : baseline.benchmarks) names.push_back(other.name);
    return {.outcome = Verdict::incomparable,
            .findings = {"the baseline has no run of this net and config, only " + join(names)}};
  }
  const Benchmark& old = *found;
  if (old.config != now.config)
    return {.outcome = Verdict::incomparable, .findings = differences(old.config, now.config)};

  Verdict verdict{.old = found};
  const double noise = kNoiseDeviations * std::hypot(standard_error(old), standard_error(now));
  const bool slower = now.seconds - old.seconds > std::max(tolerance * old.seconds, noise);
  if (slower) {
    verdict.findings.push_back(
        fmt::format("the step is {:.1f}% slower: {} -> {} (tolerance {:g}%, noise {:.1f}%)",
                    100 * (now.seconds / old.seconds - 1), format_seconds(old.seconds),
                    format_seconds(now.seconds), 100 * tolerance, 100 * noise / old.seconds));
  } else if (noise > tolerance * old.seconds) {
    log_warning(
        fmt::format("{}: the noise is {:.1f}%, so a smaller slowdown cannot be seen; raise "
                    "-seconds, or use a quieter machine",
                    now.name, 100 * noise / old.seconds));
  }
  if (now.peak_bytes > (1 + kMemoryTolerance) * old.peak_bytes) {
    verdict.findings.push_back(fmt::format(
        "peak memory grew: {} -> {}", format_bytes(old.peak_bytes), format_bytes(now.peak_bytes)));
  }
  const auto compare_loss = [&](const std::string& which, double before, double after) {
    const double rounding = loss_rounding(old, before);
    if (std::abs(after - before) <= rounding) return;
    verdict.findings.push_back(
        fmt::format("the {} moved: {:.6g} -> {:.6g} (rounding explains {:.2g})", which, before,
                    after, rounding));
  };
  compare_loss("first loss", old.first_loss, now.first_loss);
  if (now.config.phase == "TRAIN")
    compare_loss(fmt::format("loss after {} steps", kSeededSteps), old.loss, now.loss);
  if (!verdict.findings.empty()) verdict.outcome = Verdict::regressed;
  verdict.moved = moved_layers(old, now, slower);
  return verdict;
}

}  // namespace cortado::framework
