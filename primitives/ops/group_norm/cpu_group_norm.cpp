// Group norm on the CPU. A thread takes whole samples, as channels-last floats. Sums go down the
// pixels into one double a channel, so every loop runs along the channels.
#include <algorithm>
#include <vector>

#include "ops/group_norm/engines.hpp"
#include "plan/streaming.hpp"
#include "runtime/parallel.hpp"

namespace cortado::group_norm {
namespace {

constexpr int64_t kValuesPerThread = 8192;  // fewer are not worth waking a thread for

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

// Sets each channel's sums of a - a_centre, and of that times b - b_centre.
CORTADO_VECTORIZED void sum_pixels(const Shape& s, const float* a, const float* a_centre,
                                   const float* b, const float* b_centre, double* sums,
                                   double* products) {
  const int64_t channels = s.channels;
  std::fill_n(sums, channels, 0.0);
  std::fill_n(products, channels, 0.0);
  for (int64_t pixel = 0; pixel < s.pixels; ++pixel, a += channels, b += channels) {
    for (int64_t c = 0; c < channels; ++c) {
      const double value = a[c] - a_centre[c];
      sums[c] += value;
      products[c] += value * (b[c] - b_centre[c]);
    }
  }
}

// The weighted sum of a group's channels, divided by the group's size.
CORTADO_VECTORIZED double group_mean(const Shape& s, int64_t group, const double* values,
                                     const float* weights) {
  const int64_t first = group * s.group_channels, end = first + s.group_channels;
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t c = first; c < end; ++c) sum += values[c] * weights[c];
  return sum / static_cast<double>(s.group_size());
}

// y = (x - centre) * slope + level (+ dy * gain), with coefficients by channel.
struct Map {
  Floats centre, slope, level, gain;

  explicit Map(int64_t channels)
      : centre(channels), slope(channels), level(channels), gain(channels) {}
};

CORTADO_VECTORIZED void apply(const Shape& s, const Map& map, const float* x, const float* dy,
                              float* __restrict y) {
  const int64_t channels = s.channels;
  for (int64_t at = 0; at < s.pixels * channels; at += channels) {
    for (int64_t c = 0; c < channels; ++c) {
      y[at + c] = (x[at + c] - map.centre[c]) * map.slope[c] + map.level[c];
    }
    if (dy == nullptr) continue;
    for (int64_t c = 0; c < channels; ++c) y[at + c] += dy[at + c] * map.gain[c];
  }
}

Floats values_of(const Vector& vector, int64_t count, float absent) {
  Floats values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = vector.value_or(i, absent);
  return values;
}

void fill_group(const Shape& s, int64_t group, Floats& channels, double value) {
  std::fill_n(&channels[group * s.group_channels], s.group_channels, static_cast<float>(value));
}

void run_forward(const GroupNormForward& p, const Arguments& args) {
  const Settings settings(p, args);
  const Shape& s = settings.shape;
  const Lines xs(args, p.x, 1), ys(args, p.y, 1);
  const int64_t size = s.pixels * s.channels;
  const Floats scale = values_of(settings.scale, s.channels, 1), ones(s.channels, 1);
  const Floats zeros(s.channels);
  parallel_for(s.samples, ceil_div(kValuesPerThread, size), [&](int64_t first, int64_t end) {
    Floats scratch(2 * size);
    Doubles sums(s.channels), squares(s.channels);
    Map map(s.channels);
    map.level = values_of(settings.shift, s.channels, 0);
    for (int64_t n = first; n < end; ++n) {
      const float* x = xs.read(n * s.pixels, s.pixels, scratch.data());
      if (p.centred) {
        sum_pixels(s, x, zeros.data(), x, zeros.data(), sums.data(), squares.data());
        for (int64_t g = 0; g < s.groups; ++g) {
          fill_group(s, g, map.centre, group_mean(s, g, sums.data(), ones.data()));
        }
      }
      sum_pixels(s, x, map.centre.data(), x, map.centre.data(), sums.data(), squares.data());
      for (int64_t g = 0; g < s.groups; ++g) {
        const double inverse =
            1 / std::sqrt(group_mean(s, g, squares.data(), ones.data()) + p.epsilon);
        settings.mean.set(n, g, map.centre[g * s.group_channels]);
        settings.inverse_deviation.set(n, g, static_cast<float>(inverse));
        fill_group(s, g, map.slope, inverse);
      }
      for (int64_t c = 0; c < s.channels; ++c) map.slope[c] *= scale[c];
      float* y = ys.target(n * s.pixels, s.pixels, &scratch[size]);
      apply(s, map, x, nullptr, y);
      ys.write(n * s.pixels, s.pixels, y);
    }
  });
}

// Makes dx for some samples, and adds their sums of dy and of dy * x^ to `totals`, by channel.
void backward_samples(const GroupNormBackward& p, const Arguments& args, int64_t first, int64_t end,
                      double* totals) {
  const Settings settings(p, args);
  const Shape& s = settings.shape;
  const Lines xs(args, p.x, 1), dys(args, p.dy, 1), dxs(args, p.dx, 1);
  const int64_t size = s.pixels * s.channels;
  const Floats scale = values_of(settings.scale, s.channels, 1), zeros(s.channels);
  Floats scratch(3 * size);
  Doubles sums(s.channels), products(s.channels);
  Map map(s.channels);
  for (int64_t n = first; n < end; ++n) {
    const float* x = xs.read(n * s.pixels, s.pixels, scratch.data());
    const float* dy = dys.read(n * s.pixels, s.pixels, &scratch[size]);
    for (int64_t g = 0; g < s.groups; ++g) fill_group(s, g, map.centre, settings.mean.get(n, g));
    sum_pixels(s, dy, zeros.data(), x, map.centre.data(), sums.data(), products.data());
    for (int64_t g = 0; g < s.groups; ++g) {
      const double inverse = settings.inverse_deviation.get(n, g);
      const double level = settings.centred ? group_mean(s, g, sums.data(), scale.data()) : 0;
      const double slope = group_mean(s, g, products.data(), scale.data()) * inverse * inverse;
      fill_group(s, g, map.level, -level * inverse);
      fill_group(s, g, map.slope, -slope * inverse);
      fill_group(s, g, map.gain, inverse);
    }
    for (int64_t c = 0; c < s.channels; ++c) {
      totals[c] += sums[c];
      totals[s.channels + c] += products[c] * map.gain[c];
      map.gain[c] *= scale[c];
    }
    float* dx = dxs.target(n * s.pixels, s.pixels, &scratch[2 * size]);
    apply(s, map, x, dy, dx);
    dxs.write(n * s.pixels, s.pixels, dx);
  }
}

void run_backward(const GroupNormBackward& p, const Arguments& args) {
  const Settings settings(p, args);
  const Shape& s = settings.shape;
  const int64_t parts = std::clamp<int64_t>(p.x.count() / kValuesPerThread, 1, cpu_threads());
  Doubles totals(parts * 2 * s.channels);
  parallel_for(parts, 1, [&](int64_t first, int64_t end) {
    for (int64_t part = first; part < end; ++part) {
      backward_samples(p, args, s.samples * part / parts, s.samples * (part + 1) / parts,
                       &totals[part * 2 * s.channels]);
    }
  });
  for (size_t i = 2 * s.channels; i < totals.size(); ++i) totals[i % (2 * s.channels)] += totals[i];
  for (int64_t c = 0; c < s.channels; ++c) {
    settings.store_channel_sums(c, static_cast<float>(totals[c]),
                                static_cast<float>(totals[s.channels + c]));
  }
}

}  // namespace

Offer cpu_forward(const GroupNormForward& p, const Device& device) {
  return offer_streaming(p, device, run_forward);
}

Offer cpu_backward(const GroupNormBackward& p, const Device& device) {
  return offer_streaming(p, device, run_backward);
}

}  // namespace cortado::group_norm
