#include "graph/passes/frozen.hpp"

#include <algorithm>

#include "runtime/numeric.hpp"

namespace cortado {

FrozenWork::FrozenWork(Program& program) {
  program.mark_frozen_nodes();
  const Nodes nodes = program.nodes();
  if (std::ranges::none_of(nodes, &Node::frozen)) return;
  for (const Node* node : nodes) {
    for (const auto& [name, tensor, access] : node->operands) {
      if (!node->frozen || access == Access::read ||
          std::ranges::all_of(program.readers(tensor), &Node::frozen)) {
        continue;
      }
      Placement& place = results_[tensor.buffer];
      place.label = node->labels[0] + " " + name + ", prepared";
      place.bytes = std::max(place.bytes, buffer_bytes(tensor));
    }
  }
  for (auto& [buffer, place] : results_) {
    program.make_external(buffer);
    place.offset = bytes_;
    bytes_ += round_up(place.bytes, kMemoryAlignment);
  }

  Program work = program;
  for (Node* node : work.nodes()) {
    if (!node->frozen) work.erase(*node);
  }
  for (Node* node : nodes) {
    if (node->frozen) program.erase(*node);
  }
  // It will run on one stream, which needs no tensor for longer than two would.
  schedule_ = make_schedule(work, {});
  for (Step& step : schedule_.steps) step.beside = false;
}

Schedules FrozenWork::with(Schedule rest) const {
  if (schedule_.steps.empty()) return {.each_run = std::move(rest)};
  const size_t start =
      round_up(std::max(rest.arena_bytes, schedule_.arena_bytes), kMemoryAlignment);
  rest.arena_bytes = start + bytes_;
  rest.offsets.insert(schedule_.offsets.begin(), schedule_.offsets.end());
  for (auto [buffer, place] : results_) {
    rest.offsets[buffer] = place.offset += start;
    place.last_step = static_cast<int>(rest.steps.size()) - 1;
    rest.placements.push_back(std::move(place));
  }
  return {schedule_, std::move(rest)};
}

}  // namespace cortado
