// cortado fit: prints what was chosen, and at the end what to do next.
#include "framework/fit.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
#include "apps/cortado/signals.hpp"
#include "framework/quoting.hpp"

namespace cortado::app {

using namespace framework;

namespace {

// As one word of a shell.
std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("/._-+").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (std::ranges::all_of(text, is_plain)) return text;
  std::string word = "'";
  for (const char letter : printable(text)) word += letter == '\'' ? "'\\''" : std::string{letter};
  return word + "'";
}

}  // namespace

void fit_and_report(const FitSettings& settings) {
  std::function<Solver::Action()> signals;
  const auto begin = [&](const std::string& found, const std::vector<FitChoice>& choices) {
    std::vector<Row> rows = {{"Flag", "Value", "Why"}};
    for (const auto& [flag, value, reason] : choices)
      rows.push_back({"-" + flag, value, reason.empty() ? "as given" : reason});
    print(fmt::format("Found {}\n\n{}\n", printable(found), table(rows)));
    flush_stdout();
    signals = watch_signals("stop", "snapshot");
  };
  const FitResult result = fit(settings, {begin, [&] { return signals(); }});
  if (!result.finished) {
    print(fmt::format("Stopped, and saved in {}. The same command goes on from there.\n",
                      printable(result.folder)));
    return;
  }
  std::vector<Row> rows = {{"On the validation set", "Best weights"}};
  for (const auto& [name, value] : result.measures)
    rows.push_back({name, fmt::format("{:.4f}", value)});
  const std::string weights = shell_word(result.weights);
  print(fmt::format(
      "\n{}\nThe report is {}. To use the model:\n\n  cortado predict -weights {} photo.jpg{}\n"
      "  cortado export -weights {} -out model.onnx\n",
      table(rows), printable(result.report), weights, result.task == "masks" ? " -out masks" : "",
      weights));
}

}  // namespace cortado::app
