#include "framework/study/report.hpp"

#include "data/files.hpp"
#include "framework/log.hpp"
#include "framework/study/json.hpp"
#include "framework/study/page.hpp"

namespace cortado::framework {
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

}  // namespace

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

std::string report_page(const StepRecord* step, const std::map<std::string, Curves>& runs) {
  // With no "<" in it, no name can end the script element that holds the data.
  std::string json;
  for (const char letter : report_json(step, runs)) {
    if (letter == '<')
      json += "\\u003c";
    else
      json += letter;
  }
  constexpr std::string_view kMark = "{{data}}";
  std::string page = kReportPage;
  return page.replace(page.find(kMark), kMark.size(), json);
}

}  // namespace cortado::framework
