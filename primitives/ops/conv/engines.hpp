// The engines of every convolution problem, plain or fused.
#pragma once

#include <vector>

#include "ops/conv/fused_task.hpp"
#include "plan/operation.hpp"

namespace cortado::conv {

Offer cpu_engine(const ConvTask& task, const Device& device);
Offer im2col_engine(const ConvTask& task, const Device& device);
Offer general_engine(const FusedTask& task, const Device& device);
Offer sm80_engine(const FusedTask& task, const Device& device);
Offer patches_engine(const FusedTask& task, const Device& device);
Offer direct_engine(const FusedTask& task, const Device& device);

// Why a kernel that stores through TargetWriter (target_writer.cuh) cannot run the task, or "".
std::string obstacle_to_target_writer(const FusedTask& task);

const std::vector<Engine<FusedTask>>& task_engines();

template <class P>
std::vector<Engine<P>> engines() {
  constexpr bool kFused = !requires(P p) { p.geometry; };
  std::vector<Engine<P>> all;
  for (const Engine<FusedTask>& engine : task_engines()) {
    if (kFused && (engine.by_name_only || engine.device == DeviceKind::cpu)) continue;
    all.push_back({engine.name, engine.device,
                   [offer = engine.offer](const P& p, const Device& device) {
                     const FusedTask task(p);
                     return task.code.obstacle.empty() ? offer(task, device)
                                                       : decline(task.code.obstacle);
                   },
                   engine.by_name_only, engine.serves_matmul});
  }
  return all;
}

}  // namespace cortado::conv
