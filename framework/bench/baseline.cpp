#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "framework/bench/gate.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"
#include "framework/study/measure.hpp"

namespace cortado::framework {
namespace {

constexpr int kAttempts = 3;

Benchmark measured(const SuiteEntry& entry) {
  Benchmark result = run_benchmark(entry.settings);
  if (!entry.name.empty()) result.name = entry.name;
  return result;
}

// The entry that ran the same thing, whatever its name; failing that, the one that was meant to.
const Benchmark* counterpart(const Benchmark& now, const std::vector<Benchmark>& all) {
  const auto likeness = [&](const Benchmark& old) {
    return 2 * (old.config == now.config) + (old.name == now.name);
  };
  const auto best = std::ranges::max_element(all, {}, likeness);
  return best != all.end() && (likeness(*best) > 0 || all.size() == 1) ? &*best : nullptr;
}

TimeChange change_from(const Benchmark& old, const Benchmark& now) {
  const double ratio = now.seconds / old.seconds;
  return {ratio - 1, std::hypot(noise_of(old), ratio * noise_of(now))};
}

// Other processes slow a step in two ways. They keep its threads waiting, which is counted. And
// they share its caches and the halves of its cores, which is not, but has a bound.
bool is_slower_than_load_explains(const Benchmark& old, const Benchmark& now, double tolerance) {
  constexpr double kMostSharing = 1.75;
  const double mean =
      std::reduce(now.windows.begin(), now.windows.end()) / static_cast<double>(now.windows.size());
  const double most = kMostSharing * (1 + tolerance + noise_of(old));
  // A hypervisor's turns count as no wait, but as no CPU time either.
  return std::min(mean, now.seconds) * (1 - now.waiting) > most * old.seconds &&
         now.cpu_seconds >= most * old.cpu_seconds;
}

// A load only ever slows a step: it casts doubt on a slowdown now, and on a pass then.
Verdict::Outcome outcome_of(const Benchmark& old, const Benchmark& now, double tolerance) {
  constexpr double kLeastStale = 0.15;
  if (is_slower_than_load_explains(old, now, tolerance)) return Verdict::regressed;
  const TimeChange time = change_from(old, now);
  const Verdict::Outcome outcome = time.outcome(tolerance);
  if (outcome == Verdict::regressed) return now.load > tolerance ? Verdict::noisy : outcome;
  const double gain = old.seconds / now.seconds - 1;
  if (gain > std::max(3 * tolerance, kLeastStale) && -time.change > time.noise)
    return Verdict::stale;
  return old.load > tolerance ? Verdict::noisy : outcome;
}

}  // namespace

Judged measure_baseline(const SuiteEntry& entry, double tolerance) {
  for (int attempt = 1;; ++attempt) {
    Judged result{measured(entry)};
    const std::string doubt = unsteadiness(result.benchmark, tolerance);
    if (doubt.empty()) return result;
    result.verdict.add(Verdict::noisy, doubt);
    if (attempt == kAttempts) return result;
    log_info("Measuring again, since " + doubt);
  }
}

Judged hold_to_baseline(const SuiteEntry& entry, const BenchRun& baseline, double tolerance) {
  Benchmark now = measured(entry);
  const Benchmark* old = counterpart(now, baseline.benchmarks);
  if (old == nullptr) {
    std::vector<std::string> names;
    for (const Benchmark& other : baseline.benchmarks) names.push_back(other.name);
    return {now,
            {.outcome = Verdict::incomparable,
             .findings = {"the baseline has no run of this net and config, only " + join(names)}}};
  }
  if (auto other = mismatch(old->config, now.config, "the baseline's")) return {now, *other};

  // One pass settles it. It takes two measurements that agree to fail.
  std::vector<Verdict::Outcome> seen = {outcome_of(*old, now, tolerance)};
  const auto settled = [&] {
    return seen.back() == Verdict::passed ||
           (seen.back() != Verdict::noisy && std::ranges::count(seen, seen.back()) > 1);
  };
  while (!settled() && std::ssize(seen) < kAttempts) {
    log_info(fmt::format("Measuring again, since the time changed by {:+.1f}%",
                         100 * change_from(*old, now).change));
    now = measured(entry);
    seen.push_back(outcome_of(*old, now, tolerance));
  }
  Verdict verdict = compare(*old, now, change_from(*old, now),
                            settled() ? seen.back() : Verdict::noisy, tolerance);
  if (settled()) return {now, verdict};
  for (const auto& [when, run] : {std::pair("in the baseline", *old), {"now", now}}) {
    if (const std::string doubt = unsteadiness(run, tolerance); !doubt.empty())
      verdict.add(Verdict::noisy, fmt::format("{}, {}", when, doubt));
  }
  if (seen.back() != Verdict::noisy) verdict.add(Verdict::noisy, "no other measurement agreed");
  return {now, verdict};
}

// From the driver's management library, which is loaded by name so that nothing has to link it.
std::string driver_version() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  if (library == nullptr) return "none";
  const auto start = reinterpret_cast<int (*)()>(dlsym(library, "nvmlInit_v2"));
  const auto ask =
      reinterpret_cast<int (*)(char*, unsigned)>(dlsym(library, "nvmlSystemGetDriverVersion"));
  char version[96] = {};
  return start && ask && start() == 0 && ask(version, sizeof(version)) == 0 ? version : "unknown";
}

}  // namespace cortado::framework
