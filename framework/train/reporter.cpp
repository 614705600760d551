#include "framework/train/reporter.hpp"

#include "framework/log.hpp"

namespace cortado::framework {
namespace {

// Returns the values by name, each behind `prefix`.
Solver::Metrics log_outputs(const char* net, const std::string& prefix,
                            const std::vector<Score>& scores) {
  Solver::Metrics metrics;
  for (const Score& score : scores) {
    log_info(fmt::format("    {} net output #{}: {}", net, metrics.size(), score.text()));
    metrics.emplace_back(prefix + score.name(), score.value);
  }
  return metrics;
}

}  // namespace

Reporter::Reporter(Run& run)
    : run_(run),
      recent_losses_(
          Buffer::pinned(run.context->stream().device(),
                         sizeof(float) * run.settings.average_loss() * run.settings.iter_size())) {}

void Reporter::begin() {
  first_iteration_ = reported_iteration_ = run_.iteration;
  reported_at_ = Clock::now();
}

void Reporter::queue_loss_copy(int pass) {
  const proto::SolverParameter& s = run_.settings;
  if (s.display() == 0 ||
      (s.display() - run_.iteration % s.display()) % s.display() >= s.average_loss())
    return;
  const int64_t slot = run_.iteration % s.average_loss() * s.iter_size() + pass;
  const Pass& source = run_.trainer->pass();
  run_.context->stream().copy(static_cast<float*>(recent_losses_.data()) + slot,
                              source.results->address(source.loss), sizeof(float));
}

float Reporter::smoothed_loss(int passes_of_last) const {
  const int64_t window = run_.settings.average_loss(), now = run_.iteration;
  const int64_t first = std::max(first_iteration_, now - window + 1);
  double sum = 0;
  for (int64_t t = first; t <= now; ++t) {
    const float* losses =
        static_cast<const float*>(recent_losses_.data()) + t % window * run_.settings.iter_size();
    const int passes = t == now ? passes_of_last : run_.settings.iter_size();
    for (int i = 0; i < passes; ++i) sum += double{losses[i]} / passes;
  }
  return static_cast<float>(run_.ranks().mean({sum})[0] / (now + 1 - first));
}

void Reporter::tell(const Solver::Metrics& metrics) const {
  if (sink) sink(run_.iteration, metrics);
}

void Reporter::report_step(float rate) {
  const float loss = smoothed_loss(run_.settings.iter_size());
  const Clock::time_point now = Clock::now();
  const double seconds = std::chrono::duration<double>(now - reported_at_).count();
  const double speed = (run_.iteration - reported_iteration_) / seconds;
  log_info(fmt::format("Iteration {} ({:g} iter/s, {:g}s/{} iters), loss = {:g}", run_.iteration,
                       speed, seconds, run_.settings.display(), loss));
  last_loss_ = loss;
  reported_at_ = now;
  reported_iteration_ = run_.iteration;
  const Pass& pass = run_.trainer->pass();
  Solver::Metrics metrics =
      log_outputs("Train", "train/",
                  scores_of(pass, run_.ranks().mean(pass.output_values(run_.context->stream()))));
  log_info(fmt::format("Iteration {}, lr = {:g}", run_.iteration, rate));
  metrics.insert(metrics.begin(),
                 {{"loss", loss}, {"rate", rate}, {"iterations_per_second", speed}});
  tell(metrics);
}

void Reporter::report_last_pass() {
  const float loss = smoothed_loss(1);
  log_info(fmt::format("Iteration {}, loss = {:g}", run_.iteration, loss));
  tell({{"loss", loss}});
}

void Reporter::report_test(int index, const Scores& scores) const {
  if (run_.settings.test_compute_loss()) log_info(fmt::format("Test loss: {:g}", scores.loss));
  tell(log_outputs("Test", index == 0 ? "test/" : fmt::format("test{}/", index), scores.outputs));
}

}  // namespace cortado::framework
