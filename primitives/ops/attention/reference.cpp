#include "ops/attention/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/attention/dropout.hpp"

namespace cortado::attention {
namespace {

// One query against every key.
struct Row {
  int64_t index;                // among all of the problem's queries
  int64_t first_key;            // among all of its keys
  std::vector<double> scores;   // -inf where hidden
  std::vector<double> dropout;  // what each probability is multiplied by
};

double scale_of(const Tensor& q, const AttentionSettings& settings) {
  return settings.scale != 0 ? settings.scale : 1 / std::sqrt(q.sizes[3]);
}

double dot(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

void add_scaled(double* to, double factor, const double* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

int64_t length_of(const std::vector<double>& lengths, int64_t sample, int64_t most) {
  if (lengths.empty()) return most;
  return lengths[sample] > 0 ? static_cast<int64_t>(std::min<double>(lengths[sample], most)) : 0;
}

int64_t broadcast_index(const Dims& sizes, const int64_t (&place)[4]) {
  int64_t index = 0;
  for (int axis = 0; axis < 4; ++axis) index = index * sizes[axis] + place[axis] % sizes[axis];
  return index;
}

// The number, from 0 to 1, at one place of a block: see dropout.hpp.
double draw(uint64_t origin, int64_t block, int64_t place) {
  uint32_t number = pointwise::scramble(origin + block * pointwise::kGoldenRatio) >> 32;
  for (int64_t i = 0; i < place; ++i) number *= Dropout::kMultiplier;
  return number * 0x1p-32;
}

template <class P, class F>
void for_each_row(const P& p, Values& values, const F& visit) {
  const AttentionSettings& s = p.settings;
  const int64_t heads = p.q.sizes[1], queries = p.q.sizes[2], size = p.q.sizes[3];
  const int64_t key_heads = p.k.sizes[1], keys = p.k.sizes[2];
  const std::vector<double>&q = values[p.q], &k = values[p.k], &mask = values[s.mask];
  uint32_t key[4] = {};
  std::ranges::transform(values[s.random_key], key,
                         [](double word) { return static_cast<int32_t>(word); });
  constexpr int64_t kSide = Dropout::kBlock;
  const int64_t down = ceil_div(queries, kSide), across = ceil_div(keys, kSide);
  const uint64_t origin = pointwise::random_origin(key, s.salt, heads * down * across);

  for (int64_t index = 0; index < p.q.sizes[0] * heads * queries; ++index) {
    const int64_t i = index % queries, head = index / queries % heads, n = index / queries / heads;
    const int64_t query_length = length_of(values[s.query_lengths], n, queries);
    const int64_t key_length = length_of(values[s.key_lengths], n, keys);
    Row row{index, (n * key_heads + head / (heads / key_heads)) * keys};
    for (int64_t j = 0; j < keys; ++j) {
      const bool hidden = i >= query_length || j >= key_length ||
                          (s.causal == Causal::top_left && j > i) ||
                          (s.causal == Causal::bottom_right && key_length - j < query_length - i);
      double score = scale_of(p.q, s) * dot(&q[index * size], &k[(row.first_key + j) * size], size);
      if (s.mask) score += mask[broadcast_index(s.mask.sizes, {n, head, i, j})];
      row.scores.push_back(hidden ? -HUGE_VAL : score);
      const int64_t block = ((n * heads + head) * down + i / kSide) * across + j / kSide;
      const bool dropped =
          s.dropout > 0 && draw(origin, block, i % kSide * kSide + j % kSide) < s.dropout;
      row.dropout.push_back(dropped ? 0 : 1 / (1.0 - s.dropout));
    }
    visit(row);
  }
}

double log_sum_of(const std::vector<double>& scores) {
  if (std::ranges::all_of(scores, [](double s) { return s == -HUGE_VAL; })) return -HUGE_VAL;
  const double peak = std::ranges::max(scores);
  double sum = 0;
  for (const double score : scores) sum += std::exp(score - peak);
  return peak + std::log(sum);
}

}  // namespace

void forward_reference(const AttentionForward& p, Values& values) {
  const int64_t size = p.v.sizes[3];
  const std::vector<double>& v = values[p.v];
  std::vector<double>& y = values[p.y];
  std::ranges::fill(y, 0);
  for_each_row(p, values, [&](const Row& row) {
    const double log_sum = log_sum_of(row.scores);
    if (p.log_sums) values[p.log_sums][row.index] = log_sum;
    if (log_sum == -HUGE_VAL) return;
    for (int64_t j = 0; j < std::ssize(row.scores); ++j) {
      add_scaled(&y[row.index * size], std::exp(row.scores[j] - log_sum) * row.dropout[j],
                 &v[(row.first_key + j) * size], size);
    }
  });
}

void backward_reference(const AttentionBackward& p, Values& values) {
  const int64_t size = p.q.sizes[3], value_size = p.v.sizes[3];
  const std::vector<double>&q = values[p.q], &k = values[p.k], &v = values[p.v];
  std::vector<double>&dq = values[p.dq], &dk = values[p.dk], &dv = values[p.dv];
  for (auto* gradient : {&dq, &dk, &dv}) std::ranges::fill(*gradient, 0);
  for_each_row(p, values, [&](const Row& row) {
    const double log_sum = values[p.log_sums][row.index];
    if (log_sum == -HUGE_VAL) return;
    const double* dy = &values[p.dy][row.index * value_size];
    // The mean, under the probabilities, of their gradients.
    const double mean = dot(dy, &values[p.y][row.index * value_size], value_size);
    for (int64_t j = 0; j < std::ssize(row.scores); ++j) {
      const int64_t key = row.first_key + j;
      const double probability = std::exp(row.scores[j] - log_sum);
      const double dprobability = row.dropout[j] * dot(dy, &v[key * value_size], value_size);
      const double dproduct = scale_of(p.q, p.settings) * probability * (dprobability - mean);
      add_scaled(&dv[key * value_size], probability * row.dropout[j], dy, value_size);
      add_scaled(&dq[row.index * size], dproduct, &k[key * size], size);
      add_scaled(&dk[key * size], dproduct, &q[row.index * size], size);
    }
  });
}

}  // namespace cortado::attention
