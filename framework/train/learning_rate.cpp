#include "framework/train/learning_rate.hpp"

#include <cmath>
#include <numbers>

namespace cortado::framework {
namespace {

double policy_rate(const proto::SolverParameter& s, int64_t t, int& drops) {
  const std::string& policy = s.lr_policy();
  const double base = s.base_lr(), gamma = s.gamma();
  const double done = s.max_iter() > 0 ? std::min(1.0, static_cast<double>(t) / s.max_iter()) : 0;
  if (policy == "step") drops = static_cast<int>(t / s.stepsize());
  if (policy == "multistep" && drops < s.stepvalue_size() && t >= s.stepvalue(drops)) ++drops;
  if (policy == "step" || policy == "multistep") return base * std::pow(gamma, drops);
  if (policy == "exp") return base * std::pow(gamma, t);
  if (policy == "inv") return base * std::pow(1 + gamma * t, -s.power());
  if (policy == "sigmoid") return base / (1 + std::exp(-gamma * (t - s.stepsize())));
  if (policy == "poly") return std::lerp(double{s.min_lr()}, base, std::pow(1 - done, s.power()));
  if (policy == "cosine") {
    return std::lerp(double{s.min_lr()}, base, (1 + std::cos(std::numbers::pi * done)) / 2);
  }
  return base;
}

}  // namespace

float learning_rate(const proto::SolverParameter& settings, int64_t t, int& drops) {
  double rate = policy_rate(settings, t, drops);
  if (t < settings.rampup_interval()) {
    const double share = static_cast<double>(t) / settings.rampup_interval();
    rate = settings.rampup_lr() + (settings.base_lr() - settings.rampup_lr()) * share * share;
  }
  if (t < settings.warmup_iter()) rate *= (t + 1.0) / settings.warmup_iter();
  return static_cast<float>(rate);
}

}  // namespace cortado::framework
