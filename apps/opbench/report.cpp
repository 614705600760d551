#include "opbench/report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace cortado::opbench {
namespace {

std::string text(const Json& row, const char* field) { return row.value(field, ""); }

std::string figure(const Json& row, const char* field) {
  return row.contains(field) ? fmt::format("{:.1f}", row[field].get<double>()) : "-";
}

std::string size_text(size_t bytes) {
  if (bytes < 1024) return std::to_string(bytes);
  return bytes < (1 << 20) ? fmt::format("{:.0f}K", bytes / 1024.0)
                           : fmt::format("{:.1f}M", bytes / 1048576.0);
}

std::string label(const Json& row) { return text(row, "name") + " " + text(row, "operation"); }

// A ratio of times from which two are taken to be level.
constexpr double kLevel = 0.95;

// The geometric mean of some ratios, the share that are level or better, and the lowest one's row.
class Ratios {
 public:
  void add(double ratio, const Json& row) {
    if (!std::isfinite(ratio) || ratio <= 0) return;
    if (count_ == 0 || ratio < worst_) {
      worst_ = ratio;
      worst_name_ = label(row);
    }
    logs_ += std::log(ratio);
    ++count_;
    level_ += ratio >= kLevel ? 1 : 0;
  }

  void write(Json& summary, const char* field) const {
    if (count_ == 0) return;
    summary[field] = {{"geometric_mean", std::exp(logs_ / count_)},
                      {"share_level", static_cast<double>(level_) / count_},
                      {"worst", worst_},
                      {"worst_problem", worst_name_}};
  }

 private:
  double logs_ = 0;
  int count_ = 0;
  int level_ = 0;
  double worst_ = 0;
  std::string worst_name_;
};

// cuDNN's time over ours, in the rows that have both.
struct PeerTotal {
  void add(const Json& row) {
    ours += row["count"].get<int>() * row["us"].get<double>();
    theirs += row["count"].get<int>() * row["cudnn_us"].get<double>();
  }

  double ours = 0;
  double theirs = 0;
};

void print_ratios(const Json& summary, const char* field, const char* title) {
  if (!summary.contains(field)) return;
  const Json& ratios = summary[field];
  fmt::print("  {}: geometric mean {:.3f}, {:.1f}% at {} or better, worst {:.2f} ({})\n", title,
             ratios["geometric_mean"].get<double>(), 100 * ratios["share_level"].get<double>(),
             kLevel, ratios["worst"].get<double>(), text(ratios, "worst_problem"));
}

}  // namespace

void print_heading(const std::string& set) {
  fmt::print("\n{:<36} {:>5} {:>9} {:>9} {:>9} {:>6} {:>9} {:<9} engine\n", set, "count", "us",
             "floor", "cuDNN", "ratio", "workspace", "check");
}

void print_row(const Json& row) {
  if (row.contains("check")) {
    const bool compared = row.contains("us") && row.contains("cudnn_us");
    fmt::print("{:<36} {:>5} {:>9} {:>9} {:>9} {:>6} {:>9} {:<9} {}\n", label(row),
               row["count"].get<int>(), figure(row, "us"), figure(row, "floor_us"),
               figure(row, "cudnn_us"),
               compared
                   ? fmt::format("{:.2f}", row["cudnn_us"].get<double>() / row["us"].get<double>())
                   : "-",
               size_text(row["workspace_bytes"]), text(row, "check"), text(row, "engine"));
  }
  for (const Json& candidate : row.value("candidates", Json::array())) {
    if (!candidate.contains("check")) continue;
    fmt::print("    {:<38} {:>9}  estimate {:>9} {:>15} {} {}\n", text(candidate, "engine"),
               figure(candidate, "us"), figure(candidate, "estimate_us"),
               size_text(candidate["workspace_bytes"]), text(candidate, "check"),
               text(candidate, "fault"));
  }
  if (row.contains("cudnn_error")) fmt::print("  {}\n", text(row, "cudnn_error"));
  if (has_failed(row)) {
    const Json candidates = row.value("candidates", Json::array());
    const Json& last = row.contains("error") && !candidates.empty() ? candidates.back() : row;
    fmt::print("FAILED {}: {} # {} {}{}\n", text(row, "name"), text(row, "problem"),
               last.is_object() ? text(last, "engine") : "", text(row, "error"),
               text(row, "fault"));
  }
  std::fflush(stdout);
}

Json summarize(const std::string& set, const std::vector<Json>& rows) {
  double total = 0;
  double floor = 0;
  size_t workspace = 0;
  PeerTotal all;
  PeerTotal later_layers;
  Ratios against_peer;
  Ratios against_best;
  for (const Json& row : rows) {
    if (!row.contains("us")) continue;
    const double us = row["us"];
    total += row["count"].get<int>() * us;
    floor += row["count"].get<int>() * row["floor_us"].get<double>();
    workspace = std::max<size_t>(workspace, row["workspace_bytes"]);
    if (row.contains("cudnn_us")) {
      all.add(row);
      if (!row["first_layer"].get<bool>()) later_layers.add(row);
      against_peer.add(row["cudnn_us"].get<double>() / us, row);
    }
    if (row.contains("candidates")) {
      double best = us;
      for (const Json& other : row["candidates"]) {
        if (other.contains("us")) best = std::min(best, other["us"].get<double>());
      }
      against_best.add(best / us, row);
    }
  }
  Json summary = {
      {"set", set},  {"problems", rows.size()}, {"failed", std::ranges::count_if(rows, has_failed)},
      {"us", total}, {"floor_us", floor},       {"most_workspace_bytes", workspace}};
  if (all.ours > 0) {
    summary["cudnn_us"] = all.theirs;
    summary["cudnn_total_ratio"] = all.theirs / all.ours;
  }
  if (later_layers.ours > 0) {
    summary["cudnn_total_ratio_without_first_layer"] = later_layers.theirs / later_layers.ours;
  }
  against_peer.write(summary, "cudnn_over_ours");
  against_best.write(summary, "best_over_chosen");
  return summary;
}

void print_summary(const Json& summary) {
  fmt::print("{}: {} problems, {} failed; {:.3f} ms, floor {:.3f} ms, workspace at most {}\n",
             text(summary, "set"), summary["problems"].get<int>(), summary["failed"].get<int>(),
             summary["us"].get<double>() / 1e3, summary["floor_us"].get<double>() / 1e3,
             size_text(summary["most_workspace_bytes"]));
  if (summary.contains("cudnn_us")) {
    const double ratio = summary["cudnn_total_ratio"];
    fmt::print("  cuDNN {:.3f} ms: {:.3f} times ours, {:.3f} without the first layer\n",
               summary["cudnn_us"].get<double>() / 1e3, ratio,
               summary.value("cudnn_total_ratio_without_first_layer", ratio));
  }
  print_ratios(summary, "cudnn_over_ours", "cuDNN's time over ours");
  print_ratios(summary, "best_over_chosen", "the fastest candidate's time over the chosen one's");
  std::fflush(stdout);
}

void print_choices(const Entry& entry, const Device& device, const PlanOptions& options) {
  const Problem problem = Problem::parse(entry.line);
  const std::vector<Choice> choices = list_choices(problem, device, options);
  fmt::print("{} # {}, floor {:.1f} us\n", problem.to_string(), entry.name,
             floor_seconds(problem, device) * 1e6);
  for (const Choice& choice : choices) {
    if (choice.declined.empty()) {
      fmt::print("  {:<28} {:>11.2f} us  workspace {}\n", choice.name(), choice.seconds * 1e6,
                 size_text(choice.workspace_bytes));
    } else {
      fmt::print("  {:<28} declined: {}\n", choice.name(), choice.declined);
    }
  }
}

}  // namespace cortado::opbench
