#include "graph/passes/timing.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "plan/operation.hpp"
#include "runtime/backend.hpp"
#include "runtime/cards.hpp"
#include "runtime/parallel.hpp"

namespace cortado {
namespace {

// These bound the start-up, most of which goes into compiling the rivals that hold formulas.
constexpr double kCoveredShare = 0.9;  // of the products' time
constexpr size_t kMostContests = 64;
constexpr size_t kMostRivals = 5;
constexpr double kRivalFactor = 1.6;  // over the lowest estimate
// A problem that takes less in all of a run has little to gain.
constexpr double kLeastSeconds = 20e-6;

std::vector<Option> close_rivals(const Program& program, const Node& node) {
  std::vector<Option> all =
      list_options(node.problem, program.device(), program.plan_options(node.problem, node.labels));
  const double most_seconds = kRivalFactor * all.front().choice.seconds;
  std::erase_if(all, [&](const Option& option) {
    return !option.choice.declined.empty() || option.choice.seconds > most_seconds;
  });
  // One kernel's split counts would fill the list, so each kernel's best comes before any second.
  std::map<std::string, int> seen;
  std::vector<std::pair<int, Option>> ranked;
  for (Option& option : all) {
    const std::string name = option.choice.name();
    ranked.emplace_back(seen[name.substr(0, name.find('/'))]++, std::move(option));
  }
  std::ranges::stable_sort(ranked, {}, &std::pair<int, Option>::first);
  std::vector<Option> rivals;
  for (size_t i = 0; i < std::min(ranked.size(), kMostRivals); ++i)
    rivals.push_back(std::move(ranked[i].second));
  return rivals;
}

bool times_unasked(const Program& program) {
  const Device& device = program.device();
  const PlanOptions& options = program.options().plan;
  const char* off = std::getenv("CORTADO_NO_TIMING");
  return device.is_cuda() && device.index >= 0 && !costs_are_fitted(device) && !options.tune &&
         !options.deterministic && (off == nullptr || std::string(off) != "1");
}

// Side by side, since the timing that follows would compile them one after another.
void compile_rivals(const std::vector<Contest>& contests, const Device& device) {
  std::vector<const Option*> compiled;
  for (const Contest& contest : contests) {
    if (remembered_fastest(contest.problem, device, contest.rivals)) continue;
    for (const Option& rival : contest.rivals) {
      if (rival.text) compiled.push_back(&rival);
    }
  }
  std::atomic<size_t> next = 0;
  parallel_for(std::ssize(compiled), 1, [&](int64_t /*first*/, int64_t /*end*/) {
    const DeviceScope scope(device);
    for (size_t i = next++; i < compiled.size(); i = next++) compiled[i]->build();
  });
}

}  // namespace

std::string contest_key(const Program& program, const Node& node) {
  return node.problem.to_string() + " " + program.plan_options(node.problem, node.labels).engine;
}

std::vector<Contest> list_contests(Program& program) {
  struct Share {
    const Node* node = nullptr;
    double seconds = 0;
  };
  std::map<std::string, Share> by_key;
  double total = 0;
  for (Node* node : program.nodes()) {
    const Choice& estimate = program.estimate(*node);
    if (!node->problem.operation().flop_rate || !estimate.declined.empty()) continue;
    by_key.try_emplace(contest_key(program, *node), Share{node}).first->second.seconds +=
        estimate.seconds;
    total += estimate.seconds;
  }
  std::vector<std::pair<std::string, Share>> shares(by_key.begin(), by_key.end());
  std::ranges::stable_sort(shares, {}, [](const auto& entry) { return -entry.second.seconds; });

  std::vector<Contest> contests;
  double covered = 0;
  for (const auto& [key, share] : shares) {
    if (covered >= kCoveredShare * total || share.seconds < kLeastSeconds ||
        contests.size() == kMostContests) {
      break;
    }
    covered += share.seconds;
    std::vector<Option> rivals = close_rivals(program, *share.node);
    if (rivals.size() > 1) contests.push_back({key, share.node->problem, std::move(rivals)});
  }
  return contests;
}

Winners time_what_matters(Program& program) {
  if (!times_unasked(program)) return {};
  const std::vector<Contest> contests = list_contests(program);
  compile_rivals(contests, program.device());
  Winners winners;
  for (const auto& [key, problem, rivals] : contests)
    winners[key] = rivals[fastest_option(problem, program.device(), rivals)].choice;
  return winners;
}

}  // namespace cortado
