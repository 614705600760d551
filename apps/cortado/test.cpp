// cortado test: scores weights on each sample once, or on some batches.
#include <algorithm>
#include <cmath>

#include "apps/cortado/commands.hpp"
#include "apps/cortado/output.hpp"
#include "framework/log.hpp"
#include "framework/study/json.hpp"

namespace cortado::app {

using namespace framework;

namespace {

// The task's measures, and the net's own single numbers.
std::string overall_table(const Results& results) {
  std::vector<Row> rows = {{"result", "value"}};
  const auto add = [&](const std::string& name, double value) {
    if (std::ranges::none_of(rows, [&](const Row& row) { return row[0] == name; }))
      rows.push_back({name, fmt::format("{:.4f}", value)});
  };
  for (const auto& [name, value] : results.measures.overall) add(name, value);
  for (const Score& score : results.scores.outputs) {
    if (!score.index) add(score.name(), score.value);
  }
  return table(rows);
}

std::string label_table(const Results& results) {
  using data::Task;
  std::vector<Row> rows = {{results.task == Task::tags      ? "tag"
                            : results.task == Task::numbers ? "column"
                                                            : "class",
                            results.task == Task::masks ? "pixels" : "samples"}};
  rows[0].insert(rows[0].end(), results.measures.columns.begin(), results.measures.columns.end());
  for (const Measures::Row& row : results.measures.rows) {
    rows.push_back({results.names[row.label], std::to_string(row.count)});
    for (const double value : row.values)
      rows.back().push_back(std::isnan(value) ? "-" : fmt::format("{:.4f}", value));
  }
  return table(rows);
}

}  // namespace

void test(const NetFlags& flags) {
  constexpr int kMistakesInJson = 20;
  constexpr size_t kMostRowsUnasked = 30;
  require_outputs({flags.confusion, flags.json});
  NetSource source = net_source(flags.model, flags.weights, proto::TEST, flags.run);
  source.mirror = flags.mirror;
  const Results results =
      score_set(source, run_options(flags.run),
                {.data = flags.data,
                 .part = flags.part,
                 .batches = flags.iterations,
                 .whole_set = flags.whole_set || flags.per_class || !flags.confusion.empty(),
                 .needs_confusion = !flags.confusion.empty(),
                 .mistakes = flags.json.empty() ? 0 : kMistakesInJson});
  require(results.task || !flags.per_class,
          "-per_class needs a net whose loss shows its task, such as SoftmaxWithLoss");
  const bool by_label =
      results.task && (flags.per_class || results.measures.rows.size() <= kMostRowsUnasked);
  print_unless_taken(overall_table(results) + (by_label ? "\n" + label_table(results) : ""),
                     {flags.confusion, flags.json});
  write_output(flags.json, [&](const auto& write) { write(results_json(results)); });
  write_output(flags.confusion, [&](const auto& write) {
    write_confusion_csv(results.confusion, results.names, write);
  });
}

}  // namespace cortado::app
