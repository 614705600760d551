// What happens to a warp's 16 rows of scores between two matrix products, all in registers.
//
// mma.sync and wgmma lay their sums out alike, so both engines share this. Lane l holds rows l / 4
// and l / 4 + 8. Of every eight columns it holds two, from 2 * (l % 4) on.
#pragma once

#include "ops/attention/passes.cuh"

namespace cortado::attention {

// Where a lane's value i lies, from its first: which of its two rows, and how many columns on.
constexpr int half_of(int i) { return i / 2 % 2; }
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

CORTADO_DEVICE int lane_row() { return threadIdx.x % kWarpSize / 4; }
CORTADO_DEVICE int lane_column() { return threadIdx.x % 4 * 2; }

CORTADO_DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Rounds sums into the left operand of the next product.
template <class T, int kCount>
CORTADO_DEVICE void pack(const float (&values)[kCount], uint32_t (&pairs)[kCount / 2]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
}

// One warp's part of a step. Rows are keys if kByKey, else queries. Without kExtras there is no
// code for additive masks or dropout.
template <class T, int kColumns, bool kByKey, bool kExtras>
struct ScoreTile {
  static constexpr int kCount = kColumns / 2;
  static_assert(!kExtras || kCount <= 32, "the dropout bits fill one register");
  using Values = float[kCount];

  const Operands& p;
  Extent extent;
  int sample;
  int row;  // the warp's first
  Step step;

  // After mask(), the scores to base 2 are the values times this.
  CORTADO_DEVICE float factor() const { return kExtras ? 1 : p.scale * kLog2e; }

  // Applies every mask to the products. Rows that are padding may be left as they are.
  CORTADO_DEVICE void mask(Values& s) const {
    if constexpr (kExtras) {
#pragma unroll
      for (float& value : s) value *= p.scale * kLog2e;
      if (p.mask.type == DataType::f32) {
        add_mask<float>(s);
      } else if (p.mask.data != nullptr) {
        add_mask<T>(s);
      }
    }
    const bool all_seen = kByKey ? step.column >= extent.first_query(row + 15)
                                 : step.column + kColumns <= extent.key_end(row);
    if (all_seen) return;
    const auto edge = [&](int at) {
      return (kByKey ? extent.first_query(at) : extent.key_end(at)) - step.column - lane_column();
    };
    const int edges[] = {edge(row + lane_row()), edge(row + lane_row() + 8)};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((column_of(i) < edges[half_of(i)]) == kByKey) s[i] = -INFINITY;
    }
  }

  // The forward pass's dropout. Those that stay are scaled at the end.
  CORTADO_DEVICE void drop(Values& probabilities) const {
    if (!kExtras || p.dropout == 0) return;
    const uint32_t kept = kept_bits();
#pragma unroll
    for (int i = 0; i < kCount; ++i) probabilities[i] = kept >> i % 32 & 1 ? probabilities[i] : 0;
  }

  // Backward: products become probabilities. log_sum(i) is that of value i's query.
  template <class F>
  CORTADO_DEVICE void find_probabilities(Values& s, const F& log_sum) const {
    mask(s);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float exponent = s[i] * factor() - log_sum(i);
      // A row that a huge finite mask covers has a log sum too coarse to cancel its scores.
      const bool too_coarse = kExtras && log_sum(i) < -0x1p20F;
      s[i] = power_of_two(too_coarse ? fminf(exponent, 0) : exponent);
    }
  }

  // Backward: the probabilities' gradients become the scores', and dropout is applied to both.
  template <class F>
  CORTADO_DEVICE void find_gradients(Values& probabilities, Values& gradients,
                                     const F& mean) const {
    const uint32_t kept = kExtras && p.dropout > 0 ? kept_bits() : ~0U;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = !kExtras ? 1 : kept >> i % 32 & 1 ? p.kept_scale : 0;
      gradients[i] = probabilities[i] * (weight * gradients[i] - mean(i));
      probabilities[i] *= weight;
    }
  }

 private:
  template <class Element>
  CORTADO_DEVICE void add_mask(Values& s) const {
    const auto* head = static_cast<const Element*>(p.mask.data) + p.mask.at(sample, step.head, 0);
    const int64_t down = p.mask.strides[kByKey ? 3 : 2], across = p.mask.strides[kByKey ? 2 : 3];
    const int last_row = (kByKey ? p.keys : p.queries) - 1;
    const int last_column = (kByKey ? p.queries : p.keys) - 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t at = min(row + lane_row() + 8 * half_of(i), last_row) * down +
                         min(step.column + lane_column() + column_of(i), last_column) * across;
      s[i] += kLog2e * static_cast<float>(head[at]);
    }
  }

  // Bit i says that value i survives dropout.
  CORTADO_DEVICE uint32_t kept_bits() const {
    const Dropout dropout = p.dropout_of(sample, step.head);
    uint32_t bits = 0;
#pragma unroll 4
    for (int i = 0; i < kCount; ++i) {
      const int down = row + lane_row() + 8 * half_of(i);
      const int across = step.column + lane_column() + column_of(i);
      bits |= uint32_t{kByKey ? dropout.keeps(across, down) : dropout.keeps(down, across)} << i;
    }
    return bits;
  }
};

// Where a warp's 16 rows of a result go. Those from `length` on are padding, and get zeros.
struct ResultRows {
  int sample, head, row, length, end;

  // Writes each row's sums times its factor. The four lanes of a row first trade pairs, so that
  // each has 16 consecutive bytes.
  template <class T, int kCount>
  CORTADO_DEVICE void store(const View& view, int width, const float (&sums)[kCount],
                            const float (&factors)[2]) const {
    const int lane = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = row + lane_row() + 8 * half;
      T* const to = static_cast<T*>(view.data) + view.at(sample, head, at);
#pragma unroll
      for (int column = 0; column < 2 * kCount; column += 32) {
        uint32_t pairs[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int i = column / 2 + 4 * j + 2 * half;
          pairs[j] = pack_pair<T>(sums[i] * factors[half], sums[i + 1] * factors[half]);
        }
        trade(pairs[0], pairs[1], 1);
        trade(pairs[2], pairs[3], 1);
        trade(pairs[0], pairs[2], 2);
        trade(pairs[1], pairs[3], 2);
        if (at < end && column + 8 * lane < width) {
          *reinterpret_cast<uint4*>(to + column + 8 * lane) =
              at < length ? uint4{pairs[0], pairs[1], pairs[2], pairs[3]} : uint4{};
        }
      }
    }
  }

 private:
  // Transposes the 2 x 2 block that two lanes, `distance` apart, hold.
  CORTADO_DEVICE static void trade(uint32_t& left, uint32_t& right, int distance) {
    const bool upper = (threadIdx.x & distance) != 0;
    const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? left : right, distance);
    left = upper ? got : left;
    right = upper ? right : got;
  }
};

// Softmax a tile at a time. Powers are taken against the largest score so far, and whatever was
// summed against an earlier, smaller one decays to match.
struct OnlineSoftmax {
  float peaks[2] = {-INFINITY, -INFINITY};  // to base 2
  float sums[2] = {};                       // of this lane's columns
  float decays[2];

  // Products become powers, ready to weigh the values.
  template <class Tile>
  CORTADO_DEVICE void absorb(const Tile& tile, typename Tile::Values& s) {
    tile.mask(s);
    float largest[4] = {s[0], s[1], s[2], s[3]};
#pragma unroll
    for (int i = 4; i < Tile::kCount; ++i) largest[i % 4] = fmaxf(largest[i % 4], s[i]);
    float shifts[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = fmaxf(largest[2 * half], largest[2 * half + 1]);
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2));
      peak = fmaxf(peak * tile.factor(), peaks[half]);
      shifts[half] = peak == -INFINITY ? 0 : peak;
      decays[half] = power_of_two(peaks[half] - shifts[half]);
      peaks[half] = peak;
      sums[half] *= decays[half];
    }
#pragma unroll
    for (int i = 0; i < Tile::kCount; ++i) {
      s[i] = power_of_two(s[i] * tile.factor() - shifts[half_of(i)]);
      sums[half_of(i)] += s[i];
    }
    tile.drop(s);
  }

  // Call between absorb() and the product that adds its powers to y.
  template <int kCount>
  CORTADO_DEVICE void decay(float (&y)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) y[i] *= decays[half_of(i)];
  }

  template <class T, int kCount>
  CORTADO_DEVICE void finish(const Operands& p, const ResultRows& rows, const float (&y)[kCount]) {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = sums[half] + __shfl_xor_sync(kAllLanes, sums[half], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      factors[half] = sum == 0 ? 0 : __fdividef(p.kept_scale, sum);
      const int query = rows.row + lane_row() + 8 * half;
      if (p.log_sums.data != nullptr && lane_column() == 0 && query < rows.end) {
        p.log_sum(rows.sample, rows.head, query) =
            query < rows.length ? (peaks[half] + __log2f(sum)) * (1 / kLog2e) : -INFINITY;
      }
    }
    rows.store<T>(p.y, p.value_size, y, factors);
  }
};

}  // namespace cortado::attention
