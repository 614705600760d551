// For a problem that writes the gradients of several parameters, and has one beta for them all.
#pragma once

#include <algorithm>

#include "framework/layer.hpp"

namespace cortado::framework {

class Gradients {
 public:
  // Where each parameter's gradient goes; absent if the parameter is, or does not learn.
  std::vector<Tensor> tensors;
  float beta = 0;

  Gradients(Backward& b, const std::vector<Parameter>& parameters) {
    std::vector<Backward::Target> targets;
    for (const Parameter& parameter : parameters) {
      const auto target = parameter.value ? b.target(parameter) : std::nullopt;
      tensors.push_back(target ? target->gradient : Tensor{});
      targets.push_back(target.value_or(Backward::Target{{}, 1}));
    }
    beta = std::ranges::all_of(targets, [](const auto& to) { return to.beta == 1; }) ? 1 : 0;
    // A parameter that another layer has written to, among some that none has, takes a detour.
    for (size_t i = 0; i < targets.size(); ++i) {
      if (!tensors[i] || targets[i].beta == beta) continue;
      tensors[i] = Tensor::like(tensors[i]);
      detours_.push_back({targets[i].gradient, targets[i].gradient + tensors[i]});
    }
  }

  // Call it after adding the problem.
  void finish(Backward& b) const {
    for (const Assignment& detour : detours_) b.add(Pointwise{{detour}});
  }

 private:
  std::vector<Assignment> detours_;
};

}  // namespace cortado::framework
