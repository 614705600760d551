// Group norm of any type and strides on the GPU, with no workspace. A team of threads takes one
// group of one sample and passes over it several times.
#include "ops/group_norm/sums.cuh"
#include "plan/streaming.hpp"

namespace cortado::group_norm {
namespace {

// The team's group. Its lines are pixels.
struct Group {
  const Shape& shape;
  Team team;
  int64_t sample, number;
  bool channels_first;  // neighbouring threads take neighbouring channels, rather than pixels

  CORTADO_DEVICE Group(const Shape& s, const Lines& xs, int team_size)
      : shape(s),
        team(s.samples * s.groups, team_size),
        sample(team.line),
        channels_first(xs.step == 1) {
    number = split_index(sample, s.groups);
    wait_for_previous_kernel();
  }

  // Calls visit(line, channel) for this thread's share of the values.
  template <class F>
  CORTADO_DEVICE void share(const F& visit) const {
    team.share(shape.group_size(), [&](int64_t slow) {
      const int64_t fast = split_index(slow, channels_first ? shape.group_channels : shape.pixels);
      visit(sample * shape.pixels + (channels_first ? slow : fast),
            number * shape.group_channels + (channels_first ? fast : slow));
    });
  }
  CORTADO_DEVICE float mean(float part) const { return team.sum(part) / shape.group_size(); }
};

__global__ void group_norm_forward(int team_size, Settings s, Lines xs, Lines ys) {
  const Group group(s.shape, xs, team_size);
  // The second round corrects the first one's rounding, which matters at a large mean.
  float mean = 0;
  for (int round = 0; round < 2 && s.centred; ++round) {
    float sum = 0;
    group.share([&](int64_t line, int64_t c) { sum += Line(xs, line)[c] - mean; });
    mean += group.mean(sum);
  }
  float squares = 0;
  group.share([&](int64_t line, int64_t c) {
    const float distance = Line(xs, line)[c] - mean;
    squares += distance * distance;
  });
  const float inverse = rsqrtf(group.mean(squares) + s.epsilon);
  group.share([&](int64_t line, int64_t c) {
    const float normalized = (Line(xs, line)[c] - mean) * inverse;
    Line(ys, line).set(c, normalized * s.scale.value_or(c, 1) + s.shift.value_or(c, 0));
  });
  if (!group.team.active || group.team.member != 0) return;
  s.mean.set(group.sample, group.number, mean);
  s.inverse_deviation.set(group.sample, group.number, inverse);
}

__global__ void group_norm_backward(int team_size, Settings s, Lines xs, Lines dys, Lines dxs) {
  const Group group(s.shape, xs, team_size);
  const float mean = s.mean.get(group.sample, group.number);
  const float inverse = s.inverse_deviation.get(group.sample, group.number);
  float level = 0, slope = 0;
  group.share([&](int64_t line, int64_t c) {
    const float scaled = Line(dys, line)[c] * s.scale.value_or(c, 1);
    level += scaled;
    slope += scaled * (Line(xs, line)[c] - mean);
  });
  level = s.centred ? group.mean(level) : 0;
  slope = group.mean(slope) * inverse * inverse;
  group.share([&](int64_t line, int64_t c) {
    const float scaled = Line(dys, line)[c] * s.scale.value_or(c, 1);
    Line(dxs, line).set(c, (scaled - level - (Line(xs, line)[c] - mean) * slope) * inverse);
  });
}

// A block a channel.
__global__ void group_norm_channel_sums(Settings s, Lines xs, Lines dys) {
  const Team team(s.shape.channels, kBlockThreads);
  const int64_t channel = team.line, group = channel / s.shape.group_channels;
  wait_for_previous_kernel();
  float sum = 0, products = 0;
  team.share(xs.count, [&](int64_t line) {
    const float dy = Line(dys, line)[channel], x = Line(xs, line)[channel];
    split_index(line, s.shape.pixels);
    sum += dy;
    products += dy * (x - s.mean.get(line, group)) * s.inverse_deviation.get(line, group);
  });
  sum = team.sum(sum);
  products = team.sum(products);
  if (team.member == 0) s.store_channel_sums(channel, sum, products);
}

// A block has a cache line of channels, and its rows of threads share out the parts.
constexpr int kMergedChannels = 16;
constexpr int kMergingRows = kBlockThreads / kMergedChannels;

__global__ void group_norm_merge(Settings s, const float2* parts, int count) {
  __shared__ float2 by_thread[kBlockThreads];
  const int64_t first = int64_t{blockIdx.x} * kMergedChannels, channels = s.shape.channels;
  const int64_t own = first + threadIdx.x % kMergedChannels;
  wait_for_previous_kernel();
  by_thread[threadIdx.x] =
      sum_terms(threadIdx.x / kMergedChannels, own < channels ? count : 0, kMergingRows,
                [&](int part) { return parts[part * channels + own]; });
  __syncthreads();
  sum_runs(
      static_cast<int>(min(int64_t{kMergedChannels}, channels - first)), kMergingRows,
      [&](int c, int row) { return by_thread[row * kMergedChannels + c]; },
      [&](int c, float2 sums) { s.store_channel_sums(first + c, sums.x, sums.y); });
}

template <class... Rest>
void launch_groups(void (*kernel)(int, Settings, Rest...), const Settings& s, const Arguments& args,
                   std::type_identity_t<Rest>... rest) {
  Lines groups;
  groups.count = s.shape.samples * s.shape.groups;
  groups.length = s.shape.group_size();
  if (groups.count == 0) return;
  const int team_size = Team::size_for(groups);
  launch(kernel, Team::launch_for(groups.count, team_size), args.stream, team_size, s, rest...);
}

void run_forward(const GroupNormForward& p, const Arguments& args) {
  launch_groups(group_norm_forward, {p, args}, args, {args, p.x, 1}, {args, p.y, 1});
}

void run_backward(const GroupNormBackward& p, const Arguments& args) {
  const Settings s(p, args);
  const Lines xs(args, p.x, 1), dys(args, p.dy, 1);
  launch_groups(group_norm_backward, s, args, xs, dys, {args, p.dx, 1});
  if (!s.wants_channel_sums()) return;
  launch(group_norm_channel_sums, Team::launch_for(s.shape.channels, kBlockThreads), args.stream, s,
         xs, dys);
}

}  // namespace

void merge_channel_sums(const Settings& s, const float2* parts, int64_t count, Stream& stream) {
  if (!s.wants_channel_sums()) return;
  launch(group_norm_merge, Team::launch_for(s.shape.channels, kMergingRows), stream, s, parts,
         static_cast<int>(count));
}

Offer general_forward(const GroupNormForward& p, const Device& device) {
  return offer_streaming(p, device, run_forward, 0.1);
}

Offer general_backward(const GroupNormBackward& p, const Device& device) {
  Offer offered = offer_streaming(p, device, run_backward, 0.05);
  offered.candidates[0].seconds += kLaunchSeconds;
  return offered;
}

}  // namespace cortado::group_norm
