// What happens to a warp's 16 rows of scores between two matrix products, all in registers.
//
// mma.sync and wgmma lay their sums out alike, so the engines share this. Lane l holds rows l / 4
// and l / 4 + 8. Of every eight columns it holds two, from 2 * (l % 4) on.
#pragma once

#include "ops/attention/packed_mask.cuh"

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

// Dropout's numbers for a warp's 16 rows. Each lane hashes the seed of one block, and the lanes
// pass them round.
template <bool kByKey>
class WarpDropout {
 public:
  static constexpr int kSpan = kWarpSize * Dropout::kBlock;

  CORTADO_DEVICE explicit WarpDropout(const Operands& p) : dropout_(p.draws()) {}

  // Prepares the kSpan columns that `column` is among.
  CORTADO_DEVICE void seed(int sample, int head, int row, int column) {
    const int own = column / kSpan * kSpan + threadIdx.x % kWarpSize * Dropout::kBlock;
    seeds_ = dropout_.seed(sample, head, kByKey ? own : row, kByKey ? row : own);
  }
  // Call at each step of a job.
  template <class Work>
  CORTADO_DEVICE void follow(const Work& job, int row, Step step) {
    if (dropout_.threshold > 0 && (step.column == job.first_column || step.column % kSpan == 0)) {
      seed(job.sample, step.head, row, step.column);
    }
  }

  // Calls visit(i, whether it survives) for a lane's values from `column` on.
  template <int kCount, class F>
  CORTADO_DEVICE void for_each(int column, const F& visit) const {
#pragma unroll
    for (int block = 0; block < kCount / 8; ++block) {
      const uint32_t first =
          __shfl_sync(kAllLanes, seeds_, column / Dropout::kBlock + block) * lane_jump_;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        visit(8 * block + i, dropout_.keeps(first * jump(8 * half_of(i), column_of(i))));
      }
    }
  }

 private:
  CORTADO_DEVICE static constexpr uint32_t jump(int rows, int columns) {
    return kByKey ? Dropout::jump(columns, rows) : Dropout::jump(rows, columns);
  }

  Dropout dropout_;
  uint32_t lane_jump_ = jump(lane_row(), lane_column());
  uint32_t seeds_ = 0;
};

// One warp's part of a step. Rows are keys if kByKey, else queries. Without kExtras there is no
// code for additive masks or dropout.
template <class T, int kColumns, bool kByKey, bool kExtras>
struct ScoreTile {
  static constexpr int kCount = kColumns / 2;
  static_assert(kColumns <= PackedMask::kMostColumns);
  using Values = float[kCount];

  const Operands& p;
  const WarpDropout<kByKey>& dropout;
  Extent extent;
  int row;  // the warp's first
  int column;

  CORTADO_DEVICE bool has_mask() const { return kExtras && p.mask.data != nullptr; }

  // The scores to base 2 are the values times this, once any mask has been added.
  CORTADO_DEVICE float factor() const { return has_mask() ? 1 : p.scale * kLog2e; }

  // If has_mask(), this comes first. words(i) is this lane's word i of the packed mask.
  template <class Words>
  CORTADO_DEVICE void add_mask(Values& s, const Words& words) const {
    if (sizeof(T) == 4 || p.mask.type == DataType::f32) {
      add_mask_of<float>(s, words);
    } else {
      add_mask_of<T>(s, words);
    }
  }

  template <class Element, class Words>
  CORTADO_DEVICE void add_mask_of(Values& s, const Words& words) const {
    constexpr int kWords = sizeof(Element) / 2;
#pragma unroll
    for (int block = 0; block < kCount / 8; ++block) {
      Octet<Element> octet;
#pragma unroll
      for (int i = 0; i < kWords; ++i) octet.words[i] = words(kWords * block + i);
      // Keeps ptxas from loading all of an f32 mask at once, which would spill.
      if (kWords == 2 && block % 2 == 1 && kCount > 32) __syncwarp();
      float terms[8];
      octet.unpack(terms);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        s[8 * block + i] = fmaf(terms[i], kLog2e, s[8 * block + i] * (p.scale * kLog2e));
      }
    }
  }

  // Applies the lengths and the causal mask. Rows that are padding may be left as they are.
  CORTADO_DEVICE void hide(Values& s) const {
    const bool all_seen =
        kByKey ? column >= extent.first_query(row + 15) : column + kColumns <= extent.key_end(row);
    if (all_seen) return;
    const auto edge = [&](int at) {
      return (kByKey ? extent.first_query(at) : extent.key_end(at)) - column - lane_column();
    };
    const int edges[] = {edge(row + lane_row()), edge(row + lane_row() + 8)};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((column_of(i) < edges[half_of(i)]) == kByKey) s[i] = -INFINITY;
    }
  }

  // Calls visit(i, whether it survives dropout) for each value. Survivors are scaled at the end.
  template <class F>
  CORTADO_DEVICE void for_each_value(const F& visit) const {
    if (kExtras && p.dropout > 0) return dropout.template for_each<kCount>(column, visit);
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(i, true);
  }

  // Backward: products become probabilities. log_sum(i) is that of value i's query.
  template <class F>
  CORTADO_DEVICE void find_probabilities(Values& s, const F& log_sum) const {
    hide(s);
#pragma unroll
    for (int i = 0; i < kCount; ++i) s[i] = power_of_two(s[i] * factor() - log_sum(i));
  }

  // Backward: the probabilities' gradients become the scores', and dropout is applied to both.
  template <class F>
  CORTADO_DEVICE void find_gradients(Values& probabilities, Values& gradients,
                                     const F& mean) const {
    for_each_value([&](int i, bool kept) {
      const float whole = probabilities[i];
      probabilities[i] = kept ? whole : 0;
      // The first form takes dropout with one selection.
      gradients[i] = kExtras ? probabilities[i] * gradients[i] - whole * mean(i)
                             : whole * (gradients[i] - mean(i));
    });
  }
};

// Turns a lane's four pairs of a row, eight columns apart, into eight consecutive columns.
struct TradeByShuffles {
  CORTADO_DEVICE uint4 operator()(uint32_t (&pairs)[4]) const {
    trade(pairs[0], pairs[1], 1);
    trade(pairs[2], pairs[3], 1);
    trade(pairs[0], pairs[2], 2);
    trade(pairs[1], pairs[3], 2);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  // Transposes the 2 x 2 block that two lanes, `distance` apart, hold.
  CORTADO_DEVICE static void trade(uint32_t& left, uint32_t& right, int distance) {
    const bool upper = (threadIdx.x & distance) != 0;
    const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? left : right, distance);
    left = upper ? got : left;
    right = upper ? right : got;
  }
};

// Where a warp's 16 rows of a result go. Those from `length` on are padding, and get zeros.
template <class Trade = TradeByShuffles>
struct ResultRows {
  int sample, head, row, length, end;
  Trade trade = {};

  // Writes each row's sums times its factor.
  template <class T, int kCount>
  CORTADO_DEVICE void store(const View& view, int width, const float (&sums)[kCount],
                            const float (&factors)[2]) const {
    const int own = threadIdx.x % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = row + lane_row() + 8 * half;
      T* const to = static_cast<T*>(view.data) + view.at(sample, head, at);
#pragma unroll
      for (int column = 0; column < 2 * kCount; column += 32) {
        const Octet<T> octet = gather<T>(sums + column / 2 + 2 * half, factors[half]);
#pragma unroll
        for (int i = 0; i < int{sizeof(T) / 2}; ++i) {
          store_word(to + column + own + 4 * i, at < length ? octet.words[i] : uint4{},
                     at < end && column + own < width);
        }
      }
    }
  }

  // The backward passes leave out the scores' scale and dropout's.
  template <class T, int kCount>
  CORTADO_DEVICE void store_dq_or_dk(const Operands& p, const View& view,
                                     const float (&sums)[kCount]) const {
    store<T>(view, p.head_size, sums, {p.scale * p.kept_scale, p.scale * p.kept_scale});
  }
  template <class T, int kCount>
  CORTADO_DEVICE void store_dv(const Operands& p, const float (&sums)[kCount]) const {
    store<T>(p.dv, p.value_size, sums, {p.kept_scale, p.kept_scale});
  }

 private:
  // The compiler splits half of such stores into four, given a plain assignment, and a branch round
  // each would keep the trades from overlapping.
  CORTADO_DEVICE static void store_word(void* to, uint4 word, bool wanted) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(
            to),
        "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w), "r"(int{wanted}));
  }

  // This lane's eight consecutive columns out of a row's 32. In TF32 the product has already
  // permuted the columns: see mma_attention.cu.
  template <class T>
  CORTADO_DEVICE Octet<T> gather(const float* sums, float factor) const {
    if constexpr (sizeof(T) == 4) {
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = sums[j % 4 * 4 + j / 4] * factor;
      return Octet<T>::pack(values);
    } else {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = pack_pair<T>(sums[4 * j] * factor, sums[4 * j + 1] * factor);
      }
      return {{trade(pairs)}};
    }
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
    tile.hide(s);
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
    // Dropout's integer arithmetic fits between the exponentials.
    tile.for_each_value([&](int i, bool kept) {
      const float power = power_of_two(s[i] * tile.factor() - shifts[half_of(i)]);
      sums[half_of(i)] += power;
      s[i] = kept ? power : 0;
    });
  }

  // Call between absorb() and the product that adds its powers to y.
  template <int kCount>
  CORTADO_DEVICE void decay(float (&y)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) y[i] *= decays[half_of(i)];
  }

  template <class T, class Trade, int kCount>
  CORTADO_DEVICE void finish(const Operands& p, const ResultRows<Trade>& rows,
                             const float (&y)[kCount]) {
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
    rows.template store<T>(p.y, p.value_size, y, factors);
  }
};

}  // namespace cortado::attention
