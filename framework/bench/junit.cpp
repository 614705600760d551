#include "framework/bench/junit.hpp"

#include <fmt/core.h>

#include "framework/quoting.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {

std::string junit_xml(const BenchRun& run, std::vector<Verdict> verdicts) {
  verdicts.resize(run.benchmarks.size());
  std::string cases;
  std::map<std::string, int> counts;
  for (size_t i = 0; i < verdicts.size(); ++i) {
    const Verdict& verdict = verdicts[i];
    cases += fmt::format("  <testcase classname=\"cortado.bench\" name=\"{}\" time=\"{:.6f}\">\n",
                         xml_text(run.benchmarks[i].name), run.benchmarks[i].seconds);
    if (verdict.outcome != Verdict::passed) {
      const char* element = verdict.outcome == Verdict::regressed ? "failure" : "error";
      ++counts[element];
      std::string moved;
      for (const std::string& layer : verdict.moved) moved += xml_text(layer) + "\n";
      cases += fmt::format("    <{0} message=\"{1}\">{2}</{0}>\n", element,
                           xml_text(join(verdict.findings)), moved);
    }
    cases += "  </testcase>\n";
  }
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"
      "<testsuite name=\"cortado bench\" tests=\"{}\" failures=\"{}\" "
      "errors=\"{}\">\n{}</testsuite>\n",
      verdicts.size(), counts["failure"], counts["error"], cases);
}

}  // namespace cortado::framework
