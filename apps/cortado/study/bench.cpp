// cortado bench: timed, seeded steps of one net or a suite, held to a baseline or another build.
#include <algorithm>
#include <cmath>

#include "apps/cortado/output.hpp"
#include "apps/cortado/study/commands.hpp"
#include "apps/cortado/study/commit.hpp"
#include "data/outputs.hpp"
#include "framework/bench/gate.hpp"
#include "framework/bench/junit.hpp"
#include "framework/log_output.hpp"
#include "framework/quoting.hpp"
#include "framework/spelling.hpp"

namespace cortado::app {

using namespace framework;

namespace {

constexpr double kDefaultTolerance = 0.05;

// By Verdict::Outcome.
constexpr struct {
  const char* name;
  int status;
  const char* advice;
} kOutcomes[] = {
    {"ok", 0, ""},
    {"TOO NOISY", 3,
     "Use a quieter machine, or raise -seconds or -tolerance. On a shared one, use -against, and "
     "raise -rounds if need be."},
    {"STALE BASELINE", 4, "It would let a slowdown pass. Measure it again with -json."},
    {"REGRESSED", 1, ""},
    {"NOT COMPARABLE", 2, "Compare runs of the same device and config; -json writes a baseline."}};

std::vector<SuiteEntry> entries_of(const StudyFlags& flags) {
  require(flags.model.empty() != flags.suite.empty(),
          "name a net with -model, or a list of them with -suite");
  if (flags.suite.empty()) return {{"", flags}};
  std::vector<SuiteEntry> entries = read_suite(flags.suite, flags);
  std::vector<std::string> names;
  for (const SuiteEntry& entry : entries) names.push_back(entry.name);
  std::erase_if(entries, [&](const SuiteEntry& entry) {
    return entry.name.find(flags.only) == std::string::npos;
  });
  require(!entries.empty(), "-only {}: no benchmark's name holds that; {} has {}", flags.only,
          flags.suite, join(names));
  return entries;
}

// `verdicts` is empty if nothing was judged.
std::string summary(const BenchRun& run, const std::vector<Verdict>& verdicts,
                    std::string (*quote)(std::string_view)) {
  std::vector<Row> rows = {
      {"Benchmark", "Batch", "Precision", "ms", "Spread", "Samples/s", "Peak MiB", "Loss"}};
  if (!verdicts.empty()) rows[0].insert(rows[0].end(), {"Time change", "Verdict"});
  std::string details;
  for (size_t i = 0; i < run.benchmarks.size(); ++i) {
    const Benchmark& now = run.benchmarks[i];
    rows.push_back({quote(now.name), std::to_string(now.config.batch), now.config.precision,
                    fmt::format("{:.3f}", now.seconds * 1e3),
                    fmt::format("{:.1f}%", 100 * now.spread / now.seconds),
                    fmt::format("{:.1f}", now.config.batch / now.seconds),
                    fmt::format("{:.1f}", now.peak_bytes / 0x1p20),
                    fmt::format("{:.5g}", now.loss)});
    if (verdicts.empty()) continue;
    const Verdict& verdict = verdicts[i];
    const char* outcome = kOutcomes[verdict.outcome].name;
    rows.back().push_back(verdict.change ? fmt::format("{:+.1f}%", 100 * *verdict.change) : "-");
    rows.back().emplace_back(outcome);
    if (verdict.findings.empty() && verdict.moved.empty()) continue;
    details += fmt::format("\n{}: {}\n", quote(now.name), outcome);
    for (const std::string& finding : verdict.findings) details += "- " + quote(finding) + "\n";
    if (!verdict.moved.empty()) details += "- layers that moved:\n";
    for (const std::string& layer : verdict.moved) details += "  - " + quote(layer) + "\n";
  }
  return fmt::format("Cortado {} (commit {}) on {}, NVIDIA driver {}\n\n{}{}", run.cortado,
                     run.commit, quote(run.benchmarks[0].config.device), run.driver, table(rows),
                     details);
}

std::string primitives_table(const Benchmark& benchmark) {
  std::vector<Row> rows = {{"Primitive", "Launches", "ms"}};
  for (const auto& [name, share] : benchmark.primitives)
    rows.push_back(
        {name, std::to_string(share.launches), fmt::format("{:.3f}", share.seconds * 1e3)});
  return table(rows);
}

}  // namespace

int bench(const StudyFlags& flags) {
  require_outputs({flags.json, flags.markdown, flags.junit});
  data::require_not_output(flags.baseline);  // or it would count as a damaged baseline below
  const std::vector<SuiteEntry> entries = entries_of(flags);
  std::optional<BenchRun> baseline;
  if (!flags.baseline.empty()) {
    try {
      baseline = read_bench(flags.baseline);
    } catch (const Error& error) {
      report_failure(
          fmt::format("{}; a baseline is what `cortado bench -json` wrote", error.what()));
      return kOutcomes[Verdict::incomparable].status;
    }
  }

  const double tolerance = flags.tolerance.value_or(kDefaultTolerance);
  const bool compares = baseline || !flags.against.empty();
  const auto measure = [&](const SuiteEntry& entry) {
    if (baseline) return hold_to_baseline(entry, *baseline, tolerance);
    if (compares) return hold_to_program(entry, flags.against, tolerance, flags.rounds);
    return measure_baseline(entry, flags.json.empty() ? INFINITY : tolerance);
  };
  BenchRun run{.cortado = version(), .commit = kCommit, .driver = driver_version()};
  std::vector<Verdict> verdicts;
  Verdict::Outcome worst = Verdict::passed;
  for (const SuiteEntry& entry : entries) {
    if (!entry.name.empty()) log_info("Benchmark " + entry.name);
    const auto [benchmark, verdict] = measure(entry);
    run.benchmarks.push_back(benchmark);
    verdicts.push_back(verdict);
    worst = std::max(worst, verdict.outcome);
    if (const std::string doubt = unsteadiness(benchmark, tolerance); !compares && !doubt.empty())
      log_warning(fmt::format("The time of {} is unsure: {}", benchmark.name, doubt));
  }
  if (!compares && worst == Verdict::passed) verdicts.clear();

  std::string text = summary(run, verdicts, printable);
  if (verdicts.empty() && entries.size() == 1) text += "\n" + primitives_table(run.benchmarks[0]);
  const char* advice = worst == Verdict::incomparable && !flags.against.empty()
                           ? "Give -against a build of cortado that runs this benchmark alike."
                           : kOutcomes[worst].advice;
  if (*advice != 0) text += fmt::format("\n{}\n", advice);
  print_unless_taken(text, {flags.json, flags.markdown, flags.junit});
  if (compares || worst == Verdict::passed) {
    write_output(flags.json, bench_json(run));
  } else {
    report_failure(fmt::format(
        "-json {} was not written: a noisy baseline would let slowdowns pass, or fail sound code",
        flags.json));
  }
  write_output(flags.markdown, summary(run, verdicts, markdown_text));
  write_output(flags.junit, junit_xml(run, verdicts));
  return kOutcomes[worst].status;
}

}  // namespace cortado::app
