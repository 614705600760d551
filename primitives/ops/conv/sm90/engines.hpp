// The Hopper engines. They take 16-bit, channels-last tensors and multiply with wgmma.
#pragma once

#include <vector>

#include "ops/conv/sm90/task.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado::sm90 {

template <class P>
std::vector<Engine<P>> engines() {
#if CORTADO_WITH_HOPPER
  constexpr bool kWgrad = requires(P p) { p.dw; } || requires(P p) { p.conv.dw; };
  const auto engine = [](const char* name, Offer (*make_offer)(const Task&, const Device&)) {
    return Engine<P>{name, DeviceKind::cuda,
                     [=](const P& p, const Device& device) { return make_offer(Task(p), device); }};
  };
  return {serving_matmul(engine("sm90", kWgrad ? implicit_gemm_wgrad : implicit_gemm)),
          engine("sm90_halo", kWgrad ? halo_wgrad : halo),
          engine("sm90_patch", kWgrad ? patch_wgrad : patch)};
#else
  return {};
#endif
}

}  // namespace cortado::sm90
