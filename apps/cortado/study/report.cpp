// cortado report: one HTML page for training runs, a model, or both. The drawing is in report/.
#include "apps/cortado/output.hpp"
#include "apps/cortado/study/commands.hpp"
#include "apps/cortado/study/embedded.hpp"
#include "data/files.hpp"
#include "framework/log_output.hpp"
#include "framework/study/curves.hpp"
#include "framework/study/json.hpp"
#include "framework/study/measure.hpp"

namespace cortado::app {

using namespace framework;

namespace {

Curves curves_of_metrics(const std::string& path, const std::vector<data::Line>& lines) {
  Curves curves;
  for (const data::Line& line : lines) {
    try {
      const auto [iteration, values] = parse_metrics(line.text);
      for (const auto& [name, value] : values) add_point(curves, name, iteration, value);
    } catch (const Error& error) {
      // A run that was killed may have left half a line.
      log_warning(fmt::format("{}:{}: {}", path, line.number, error.what()));
    }
  }
  return curves;
}

Curves read_curves(const std::string& path) {
  const std::vector<data::Line> lines = data::read_lines(path);
  const bool metrics = !lines.empty() && lines[0].text.starts_with('{');
  Curves curves = metrics ? curves_of_metrics(path, lines) : curves_of_log(lines);
  require(!curves.empty(),
          "{} holds no loss or test result; give the log of `cortado train` or `caffe train`, "
          "which they write to stderr, or a file from -metrics",
          path);
  return curves;
}

}  // namespace

int report(const StudyFlags& flags) {
  require(!flags.model.empty() || !flags.logs.empty(),
          "name a net with -model, a training log with -log, or both");
  require_outputs({flags.out});
  std::map<std::string, Curves> runs;
  for (const std::string& path : flags.logs) runs[path] = read_curves(path);
  std::optional<StepRecord> step;
  if (!flags.model.empty())
    step = flags.run.target.empty() ? profile_step(flags) : plan_step(flags);

  // With no "<" in it, no name can end the script element that holds the data.
  std::string json;
  for (const char letter : report_json(step ? &*step : nullptr, runs)) {
    if (letter == '<')
      json += "\\u003c";
    else
      json += letter;
  }
  constexpr std::string_view kMark = "{{data}}";
  std::string page = kReportPage;
  write_output(flags.out, page.replace(page.find(kMark), kMark.size(), json));
  if (flags.out != "-") log_info("Wrote " + flags.out);
  return 0;
}

}  // namespace cortado::app
