// cortado report: one HTML page for training runs, a model, or both. The drawing is in report/.
#include <cinttypes>
#include <cstdio>

#include "apps/cortado/study/embedded.hpp"
#include "apps/cortado/study/json.hpp"
#include "apps/cortado/study/measure.hpp"
#include "apps/cortado/study/output.hpp"
#include "data/files.hpp"
#include "framework/log.hpp"

namespace cortado::app {

using namespace framework;

namespace {

// A run that was resumed from a snapshot replaces what came after it.
void add_point(Curves& curves, const std::string& name, int64_t iteration, double value) {
  auto& points = curves[name];
  while (!points.empty() && points.back().first >= iteration) points.pop_back();
  points.emplace_back(iteration, value);
}

// Reads the lines that Caffe's solver logs, as ours does, into the names of the metrics files.
class LogReader {
 public:
  explicit LogReader(Curves& curves) : curves_(curves) {}

  void read(const char* line) {
    if (const char* rest = after(line, "Iteration ");
        rest && std::sscanf(rest, "%" SCNd64, &iteration_) == 1) {
      if (const char* loss = after(line, ", loss = ")) add("loss", loss);
      if (const char* rate = after(line, ", lr = ")) add("rate", rate);
      if (after(line, " iter/s")) add("iterations_per_second", after(rest, "("));
      if (const char* net = after(line, "Testing net (#")) {
        const int index = std::atoi(net);
        test_prefix_ = index == 0 ? "test/" : fmt::format("test{}/", index);
      }
      seen_.clear();
    } else if (const char* output = after(line, "Train net output #")) {
      add_output("train/", output);
    } else if (const char* tested = after(line, "Test net output #")) {
      add_output(test_prefix_, tested);
    }
  }

 private:
  // Where the text goes on after these words, or null.
  static const char* after(const char* text, std::string_view words) {
    const size_t at = std::string_view(text).find(words);
    return at == std::string_view::npos ? nullptr : text + at + words.size();
  }

  void add(const std::string& name, const char* number) {
    if (number == nullptr) return;
    char* end = nullptr;
    const double value = std::strtod(number, &end);
    if (end != number) add_point(curves_, name, iteration_, value);
  }

  // Such as "1: loss = 0.5 (* 1 = 0.5 loss)". An output of several values repeats its name.
  void add_output(const std::string& prefix, const char* text) {
    const char* name = after(text, ": ");
    const char* value = name ? after(name, " = ") : nullptr;
    if (value == nullptr) return;
    const std::string key = prefix + std::string(name, value - 3);
    const int repeat = seen_[key]++;
    add(repeat == 0 ? key : fmt::format("{}[{}]", key, repeat), value);
  }

  Curves& curves_;
  int64_t iteration_ = 0;
  std::string test_prefix_ = "test/";
  std::map<std::string, int> seen_;
};

Curves read_curves(const std::string& path) {
  Curves curves;
  LogReader log(curves);
  const std::vector<data::Line> lines = data::read_lines(path);
  const bool metrics = !lines.empty() && lines[0].text.starts_with('{');
  for (const data::Line& line : lines) {
    if (!metrics) {
      log.read(line.text.c_str());
      continue;
    }
    try {
      const auto [iteration, values] = parse_metrics(line.text);
      for (const auto& [name, value] : values) add_point(curves, name, iteration, value);
    } catch (const Error& error) {
      // A run that was killed may have left half a line.
      log_warning(fmt::format("{}:{}: {}", path, line.number, error.what()));
    }
  }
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
