// cortado bench: timed, seeded steps of one net or a suite, held to a baseline.
#include <dlfcn.h>

#include <algorithm>

#include "apps/cortado/output.hpp"
#include "apps/cortado/study/commands.hpp"
#include "apps/cortado/study/commit.hpp"
#include "data/outputs.hpp"
#include "framework/log_output.hpp"
#include "framework/quoting.hpp"
#include "framework/spelling.hpp"
#include "framework/study/baseline.hpp"
#include "framework/study/json.hpp"
#include "framework/study/measure.hpp"

namespace cortado::app {

using namespace framework;

namespace {

constexpr double kDefaultTolerance = 0.05;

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

// Replaces each of the `special` characters by what `escape` makes of it, once the text is
// printable.
template <class Escape>
std::string escaped(const std::string& text, std::string_view special, const Escape& escape) {
  std::string result;
  for (const char letter : printable(text))
    result += special.find(letter) != std::string_view::npos ? escape(letter) : std::string{letter};
  return result;
}
std::string xml(const std::string& text) {
  return escaped(text, "&<>\"", [](char letter) { return fmt::format("&#{};", int{letter}); });
}
std::string markdown(const std::string& text) {
  return escaped(text, "\\`*_[<&|", [](char letter) { return std::string{'\\', letter}; });
}
std::string plain(const std::string& text) { return printable(text); }

const char* outcome_name(const Verdict& verdict) {
  constexpr const char* kNames[] = {"ok", "REGRESSED", "NOT COMPARABLE"};
  return kNames[verdict.outcome];
}

// `verdicts` is empty if there is no baseline.
std::string summary(const BenchRun& run, const std::vector<Verdict>& verdicts,
                    std::string (*quote)(const std::string&)) {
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
    rows.back().push_back(
        verdict.old ? fmt::format("{:+.1f}%", 100 * (now.seconds / verdict.old->seconds - 1))
                    : "-");
    rows.back().emplace_back(outcome_name(verdict));
    if (verdict.findings.empty() && verdict.moved.empty()) continue;
    details += fmt::format("\n{}: {}\n", quote(now.name), outcome_name(verdict));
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

std::string junit(const BenchRun& run, std::vector<Verdict> verdicts) {
  verdicts.resize(run.benchmarks.size());
  std::string cases;
  for (size_t i = 0; i < verdicts.size(); ++i) {
    const Verdict& verdict = verdicts[i];
    cases += fmt::format("  <testcase classname=\"cortado.bench\" name=\"{}\" time=\"{:.6f}\">\n",
                         xml(run.benchmarks[i].name), run.benchmarks[i].seconds);
    if (verdict.outcome != Verdict::passed) {
      std::string moved;
      for (const std::string& layer : verdict.moved) moved += xml(layer) + "\n";
      cases += fmt::format("    <{0} message=\"{1}\">{2}</{0}>\n",
                           verdict.outcome == Verdict::regressed ? "failure" : "error",
                           xml(join(verdict.findings)), moved);
    }
    cases += "  </testcase>\n";
  }
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"
      "<testsuite name=\"cortado bench\" tests=\"{}\" failures=\"{}\" "
      "errors=\"{}\">\n{}</testsuite>\n",
      verdicts.size(), std::ranges::count(verdicts, Verdict::regressed, &Verdict::outcome),
      std::ranges::count(verdicts, Verdict::incomparable, &Verdict::outcome), cases);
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
      return Verdict::incomparable;
    }
  }

  BenchRun run{.cortado = version(), .commit = kCommit, .driver = driver_version()};
  std::vector<Verdict> verdicts;
  int status = Verdict::passed;
  for (const SuiteEntry& entry : entries) {
    if (!entry.name.empty()) log_info("Benchmark " + entry.name);
    Benchmark& result = run.benchmarks.emplace_back(run_benchmark(entry.settings));
    if (!entry.name.empty()) result.name = entry.name;
    if (!baseline) continue;
    verdicts.push_back(judge(result, *baseline, flags.tolerance.value_or(kDefaultTolerance)));
    status = std::max<int>(status, verdicts.back().outcome);
  }

  std::string text = summary(run, verdicts, plain);
  if (!baseline && entries.size() == 1) text += "\n" + primitives_table(run.benchmarks[0]);
  if (status == Verdict::incomparable)
    text += "\nMeasure a baseline for this device and config with -json.\n";
  print_unless_taken(text, {flags.json, flags.markdown, flags.junit});
  write_output(flags.json, bench_json(run));
  write_output(flags.markdown, summary(run, verdicts, markdown));
  write_output(flags.junit, junit(run, verdicts));
  return status;
}

}  // namespace cortado::app
