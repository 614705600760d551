// Softmax and cross-entropy on the GPU. A team of threads takes a line and passes over it up to
// three times; all but the first pass read from L1.
#include "cuda/lines.cuh"
#include "ops/softmax/engines.hpp"
#include "plan/streaming.hpp"

namespace cortado::softmax {
namespace {

// softmax(x) = exp(x - peak) / sum
struct Normalizer {
  float peak;
  float sum;
};

CORTADO_DEVICE Normalizer find_normalizer(const Team& team, const Line& x, int64_t length) {
  float peak = -INFINITY;
  team.share(length, [&](int64_t i) { peak = fmaxf(peak, x[i]); });
  peak = team.reduce(peak, [](float a, float b) { return fmaxf(a, b); });
  if (peak == -INFINITY) peak = 0;
  float sum = 0;
  team.share(length, [&](int64_t i) { sum += expf(x[i] - peak); });
  sum = team.sum(sum);
  return {peak, sum == 0 ? 1 : sum};  // 0 only if all are -inf
}

__global__ void softmax_forward(int team_size, Lines xs, Lines ys, bool log) {
  const Team team(xs.count, team_size);
  const Line x(xs, team.line);
  const Line y(ys, team.line);
  wait_for_previous_kernel();
  const Normalizer n = find_normalizer(team, x, xs.length);
  const float log_sum = logf(n.sum);
  team.share(xs.length, [&](int64_t i) {
    y.set(i, log ? x[i] - n.peak - log_sum : expf(x[i] - n.peak) / n.sum);
  });
}

__global__ void softmax_backward(int team_size, Lines ys, Lines dys, Lines dxs, bool log) {
  const Team team(ys.count, team_size);
  const Line y(ys, team.line);
  const Line dy(dys, team.line);
  const Line dx(dxs, team.line);
  wait_for_previous_kernel();
  float sum = 0;
  team.share(ys.length, [&](int64_t i) { sum += log ? dy[i] : dy[i] * y[i]; });
  sum = team.sum(sum);
  team.share(ys.length,
             [&](int64_t i) { dx.set(i, log ? dy[i] - expf(y[i]) * sum : y[i] * (dy[i] - sum)); });
}

__global__ void cross_entropy_forward(int team_size, Lines xs, Lines labels, Lines losses,
                                      Target target) {
  const Team team(xs.count, team_size);
  const Line x(xs, team.line);
  wait_for_previous_kernel();
  const float stored_label = Line(labels, team.line).as<float>(0);
  const Normalizer n = find_normalizer(team, x, xs.length);
  const float log_sum = logf(n.sum);
  float loss = 0;
  if (target.spread != 0) {
    team.share(xs.length, [&](int64_t i) { loss += surprise(x[i] - n.peak - log_sum); });
    loss = target.spread * team.sum(loss);
  }
  if (!team.active || team.member != 0) return;
  const int64_t label = target.class_of(stored_label);
  Line(losses, team.line).as<float>(0) =
      label < 0 ? 0 : loss + target.hit * surprise(x[label] - n.peak - log_sum);
}

__global__ void cross_entropy_backward(int team_size, Lines xs, Lines labels, const float* dloss,
                                       float alpha, Lines dxs, Target target) {
  const Team team(xs.count, team_size);
  const Line x(xs, team.line);
  const Line dx(dxs, team.line);
  wait_for_previous_kernel();
  const float stored_label = Line(labels, team.line).as<float>(0);
  const float weight = dloss != nullptr ? *dloss : 1;
  const Normalizer n = find_normalizer(team, x, xs.length);
  const int64_t label = target.class_of(stored_label);
  team.share(xs.length, [&](int64_t i) {
    const float error = expf(x[i] - n.peak) / n.sum - target.spread - (i == label ? target.hit : 0);
    dx.set(i, label < 0 ? 0 : alpha * weight * error);
  });
}

template <class... Rest>
void launch_teams(void (*kernel)(int, Lines, Rest...), const Arguments& args, const Lines& lines,
                  std::type_identity_t<Rest>... rest) {
  const int team_size = Team::size_for(lines);
  launch(kernel, Team::launch_for(lines.count, team_size), args.stream, team_size, lines, rest...);
}

void run_forward(const SoftmaxForward& p, const Arguments& args) {
  launch_teams(softmax_forward, args, {args, p.x, p.axis}, {args, p.y, p.axis}, p.log);
}

void run_backward(const SoftmaxBackward& p, const Arguments& args) {
  launch_teams(softmax_backward, args, {args, p.y, p.axis}, {args, p.dy, p.axis},
               {args, p.dx, p.axis}, p.log);
}

void run_loss_forward(const CrossEntropyForward& p, const Arguments& args) {
  const int64_t axis = p.settings.axis;
  launch_teams(cross_entropy_forward, args, {args, p.x, axis}, {args, p.labels, axis},
               {args, p.losses, axis}, {p.settings, p.x.sizes[axis]});
}

void run_loss_backward(const CrossEntropyBackward& p, const Arguments& args) {
  const int64_t axis = p.settings.axis;
  launch_teams(cross_entropy_backward, args, {args, p.x, axis}, {args, p.labels, axis},
               args.data<float>(p.dloss), p.alpha, {args, p.dx, axis},
               {p.settings, p.x.sizes[axis]});
}

}  // namespace

Offer general_forward(const SoftmaxForward& p, const Device& device) {
  return offer_streaming(p, device, run_forward, 0.4);
}

Offer general_backward(const SoftmaxBackward& p, const Device& device) {
  return offer_streaming(p, device, run_backward, 0.4);
}

Offer general_loss_forward(const CrossEntropyForward& p, const Device& device) {
  return offer_streaming(p, device, run_loss_forward, 0.4);
}

Offer general_loss_backward(const CrossEntropyBackward& p, const Device& device) {
  return offer_streaming(p, device, run_loss_backward, 0.4);
}

}  // namespace cortado::softmax
