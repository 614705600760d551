#include "apps/cortado/signals.hpp"

#include <atomic>
#include <csignal>

namespace cortado::app {
namespace {

using Action = framework::Solver::Action;

std::atomic<bool> got_sigint = false, got_sighup = false, got_sigterm = false;

Action action_of(const std::string& effect) {
  if (effect == "stop") return Action::stop;
  return effect == "snapshot" ? Action::snapshot : Action::none;
}

}  // namespace

std::function<Action()> watch_signals(const std::string& sigint_effect,
                                      const std::string& sighup_effect) {
  struct sigaction action = {};
  action.sa_handler = [](int signal) {
    (signal == SIGINT ? got_sigint : signal == SIGHUP ? got_sighup : got_sigterm) = true;
  };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGHUP, SIGTERM}) sigaction(signal, &action, nullptr);
  return [on_sigint = action_of(sigint_effect), on_sighup = action_of(sighup_effect)] {
    if (got_sigterm) return Action::snapshot_and_stop;
    if (got_sighup.exchange(false)) return on_sighup;
    return got_sigint.exchange(false) ? on_sigint : Action::none;
  };
}

}  // namespace cortado::app
