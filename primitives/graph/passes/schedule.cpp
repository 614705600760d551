#include "graph/passes/schedule.hpp"

#include <algorithm>
#include <functional>

#include "graph/memory/packing.hpp"
#include "plan/choice.hpp"

namespace cortado {
namespace {

// The main stream waits for a step on the second stream at most this many of its own steps later.
// Until then the step's inputs cannot be freed.
constexpr int kLongestLead = 6;

// A step this long fills the chip, so running it beside another gains nothing and holds memory.
constexpr double kLongestBesideSeconds = 30e-6;
// Long steps are persistent kernels as a rule, whose blocks each need a whole multiprocessor. One
// that is kept waiting delays the whole step (H200, ResNet-50 at batch 256: 0.2 ms in all).
constexpr double kLongestCompanionSeconds = 45e-6;

// Moves to the second stream each short step that the main stream will not need for a while.
// Works backwards, so that a chain of such steps moves as a whole.
void choose_streams(const Nodes& nodes, Schedule& schedule) {
  std::vector<Step>& steps = schedule.steps;
  const int count = static_cast<int>(steps.size());
  for (int i = count - 1; i >= 0; --i) {
    if (steps[i].choice.seconds > kLongestBesideSeconds || nodes[i]->as<Call>() != nullptr)
      continue;
    int lead = 0;
    int join = i + 1;
    for (; join < count && steps[join].part == steps[i].part && lead < kLongestLead; ++join) {
      if (steps[join].beside) continue;
      if (conflict(*nodes[i], *nodes[join])) break;
      ++lead;
    }
    const auto companion =
        std::find_if(steps.begin() + i + 1, steps.end(), std::not_fn(&Step::beside));
    steps[i].beside = lead >= 3 && companion->choice.seconds <= kLongestCompanionSeconds;
    schedule.joins[i] = join;
  }
}

void place_buffers(const Program& program, Schedule& schedule) {
  const Nodes nodes = program.nodes();
  const int end = static_cast<int>(nodes.size()) - 1;
  const bool reuse = program.options().reuse_memory;
  std::vector<Placement>& placements = schedule.placements;
  std::unordered_map<uint64_t, size_t> of_buffer;
  std::vector<size_t> of_workspace(nodes.size());
  for (int i = 0; i <= end; ++i) {
    const Step& step = schedule.steps[i];
    const int until = step.beside ? schedule.joins[i] - 1 : i;
    for (const auto& [name, tensor, access] : nodes[i]->operands) {
      if (program.is_external(tensor)) continue;
      const auto [entry, fresh] = of_buffer.try_emplace(tensor.buffer, placements.size());
      if (fresh)
        placements.push_back({.label = step.labels[0] + " " + name, .first_step = reuse ? i : 0});
      Placement& placement = placements[entry->second];
      placement.bytes = std::max(placement.bytes, buffer_bytes(tensor));
      placement.last_step =
          reuse && program.is_private(tensor) ? std::max(placement.last_step, until) : end;
    }
    if (step.choice.workspace_bytes == 0) continue;
    of_workspace[i] = placements.size();
    placements.push_back({step.labels[0] + " workspace", 0, step.choice.workspace_bytes, i, until});
  }
  schedule.arena_bytes = pack(placements);
  for (const auto& [buffer, placement] : of_buffer)
    schedule.offsets[buffer] = placements[placement].offset;
  for (int i = 0; i <= end; ++i) {
    const bool needed = schedule.steps[i].choice.workspace_bytes > 0;
    schedule.workspace_offsets.push_back(needed ? placements[of_workspace[i]].offset : 0);
  }
}

}  // namespace

Schedule make_schedule(Program& program, const Winners& winners) {
  Schedule schedule;
  for (Node* node : program.nodes()) {
    Choice choice = program.estimate(*node);
    if (program.options().plan.tune || !choice.declined.empty()) {
      choice =
          choose(node->problem, program.device(), program.plan_options(node->problem, node->labels))
              .choice;
    }
    std::vector<std::string> notes;
    notes.reserve(node->fusions.size() + node->refusals.size() + 1);
    for (const std::string& what : node->fusions) notes.push_back("fused " + what);
    for (const std::string& what : node->refusals) notes.push_back("did not fuse " + what);
    if (const auto winner =
            winners.empty() ? winners.end() : winners.find(contest_key(program, *node));
        winner != winners.end()) {
      choice = winner->second;
      notes.emplace_back("chosen by timing");
    }
    if (!choice.warning.empty()) notes.push_back(choice.warning);
    schedule.steps.push_back({.problem = node->problem,
                              .choice = choice,
                              .labels = node->labels,
                              .notes = std::move(notes),
                              .part = node->part,
                              .recomputed = node->recomputed});
  }
  schedule.joins.resize(schedule.steps.size());
  if (program.device().is_cuda() && program.options().overlap) {
    choose_streams(program.nodes(), schedule);
  }
  place_buffers(program, schedule);
  return schedule;
}

}  // namespace cortado
