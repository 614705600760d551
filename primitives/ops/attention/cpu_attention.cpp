// Attention on the CPU. A thread converts one head's keys and values to floats, then takes its
// queries a strip at a time. A strip's scores are the only ones that exist.
#include <algorithm>
#include <vector>

#include "ops/attention/engines.hpp"
#include "ops/common/cpu_math.hpp"
#include "ops/matmul/eigen_product.hpp"
#include "runtime/parallel.hpp"

namespace cortado::attention {
namespace {

using Floats = std::vector<float>;
using matmul::Panel;

constexpr int kStrip = 64;

// Consecutive rows of one head.
struct Rows {
  int sample, head, first, count;
};

void* address(const View& view, const Rows& rows, int row) {
  return static_cast<std::byte*>(view.data) +
         view.at(rows.sample, rows.head, rows.first + row) * size_of(view.type);
}

void load(const View& view, const Rows& rows, int64_t width, Floats& to) {
  to.resize(rows.count * width);
  for (int i = 0; i < rows.count; ++i) {
    to_floats(view.type, address(view, rows, i), view.strides[3], to.data() + i * width, width);
  }
}

void store(const View& view, const Rows& rows, int64_t width, const Floats& from) {
  for (int i = 0; i < rows.count; ++i) {
    from_floats(view.type, from.data() + i * width, address(view, rows, i), view.strides[3], width);
  }
}

Panel plain(const Floats& matrix, int64_t width) { return {matrix.data(), width, false}; }
Panel transposed(const Floats& matrix, int64_t width) { return {matrix.data(), width, true}; }

// c (m x n) += a b
void add_product(int64_t m, int64_t n, int64_t k, Panel a, Panel b, Floats& c) {
  if (m == 0 || n == 0 || k == 0) return;
  const bool portable = cpu_isa() == CpuIsa::portable;
  (portable ? matmul::multiply_portable : matmul::multiply_avx2)(m, n, k, a, b, c.data());
}

void set_product(int64_t m, int64_t n, int64_t k, Panel a, Panel b, Floats& c) {
  c.assign(m * n, 0);
  add_product(m, n, k, a, b, c);
}

CORTADO_VECTORIZED float largest(const float* values, int count) {
  float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
  for (int j = 0; j < count; ++j) peak = values[j] > peak ? values[j] : peak;
  return peak;
}

// values = exp(values - shift). Returns their sum.
CORTADO_VECTORIZED float exponentiate(float* values, int count, float shift) {
  // Below this the vector exponential takes a slow path, to give what is 0 for our purposes.
  constexpr float kLeast = -87;
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int j = 0; j < count; ++j) {
    const float exponent = values[j] - shift;
    const float power = expf(exponent < kLeast ? kLeast : exponent);
    values[j] = exponent < kLeast ? 0 : power;
    sum += values[j];
  }
  return sum;
}

// One thread's scratch memory, and the steps that use it.
class Worker {
 public:
  explicit Worker(const Operands& operands) : p_(operands) {}

  void forward(int sample, int head, int first_query) {
    load_keys(sample, head / p_.group);
    const Rows rows = find_scores(sample, head, first_query);
    float factors[kStrip];
    for (int i = 0; i < rows.count; ++i) {
      float* row = scores_.data() + i * width_;
      const float peak = largest(row, width_);
      const float sum = exponentiate(row, width_, peak == -INFINITY ? 0 : peak);
      if (p_.log_sums.data != nullptr) p_.log_sum(sample, head, rows.first + i) = peak + logf(sum);
      factors[i] = sum == 0 ? 0 : p_.kept_scale / sum;
      if (p_.dropout == 0) continue;
      for_each_key(rows, i, [&](int j, bool kept) { row[j] = kept ? row[j] : 0; });
    }
    const int64_t size = p_.value_size;
    set_product(rows.count, size, width_, plain(scores_, width_), plain(v_, size), y_);
    for (int i = 0; i < rows.count; ++i) {
      for (int64_t j = 0; j < size; ++j) y_[i * size + j] *= factors[i];
    }
    store(p_.y, rows, size, y_);
  }

  void backward(int sample, int key_head) {
    load_keys(sample, key_head);
    dk_.assign(int64_t{p_.keys} * p_.head_size, 0);
    dv_.assign(int64_t{p_.keys} * p_.value_size, 0);
    for (int head = key_head * p_.group; head < (key_head + 1) * p_.group; ++head) {
      for (int first = 0; first < p_.queries; first += kStrip) {
        backward_strip(find_scores(sample, head, first));
      }
    }
    store(p_.dk, {sample, key_head, 0, p_.keys}, p_.head_size, dk_);
    store(p_.dv, {sample, key_head, 0, p_.keys}, p_.value_size, dv_);
  }

 private:
  void load_keys(int sample, int key_head) {
    if (keys_.sample == sample && keys_.head == key_head) return;
    extent_ = p_.extent(sample);
    keys_ = {sample, key_head, 0, extent_.keys};
    load(p_.k, keys_, p_.head_size, k_);
    load(p_.v, keys_, p_.value_size, v_);
  }

  // Calls visit(key, whether it survives dropout) along one row of the strip.
  template <class F>
  void for_each_key(const Rows& rows, int row, const F& visit) const {
    const Dropout dropout = p_.draws();
    uint32_t number = 0;
    for (int key = 0; key < width_; ++key, number *= Dropout::kMultiplier) {
      if (key % Dropout::kBlock == 0) {
        number = dropout.number(rows.sample, rows.head, rows.first + row, key);
      }
      visit(key, dropout.keeps(number));
    }
  }

  // Fills scores_ for the strip that starts at `first`, as far as any of its queries sees.
  Rows find_scores(int sample, int head, int first) {
    const Rows rows{sample, head, first, std::min(kStrip, p_.queries - first)};
    const int last = std::min(first + rows.count, extent_.queries) - 1;
    width_ = last < first ? 0 : extent_.key_end(last);
    const int64_t size = p_.head_size;
    load(p_.q, rows, size, q_);
    set_product(rows.count, width_, size, plain(q_, size), transposed(k_, size), scores_);
    const float scale = p_.scale;
    mask_.assign(width_, 0);
    for (int i = 0; i < rows.count; ++i) {
      float* row = scores_.data() + i * width_;
      const int end = extent_.key_end(first + i);
      if (p_.mask.data != nullptr) load(p_.mask, {sample, head, first + i, 1}, end, mask_);
      for (int j = 0; j < end; ++j) row[j] = scale * row[j] + mask_[j];
      std::fill(row + end, row + width_, -INFINITY);
    }
    return rows;
  }

  void backward_strip(const Rows& rows) {
    const int64_t size = p_.head_size, value_size = p_.value_size;
    load(p_.y, rows, value_size, y_);
    load(p_.dy, rows, value_size, dy_);
    set_product(rows.count, width_, value_size, plain(dy_, value_size), transposed(v_, value_size),
                dscores_);
    const float scale = p_.scale;
    for (int i = 0; i < rows.count; ++i) {
      float* row = scores_.data() + i * width_;
      float* drow = dscores_.data() + i * width_;
      const float log_sum = p_.log_sum(rows.sample, rows.head, rows.first + i);
      exponentiate(row, width_, log_sum == -INFINITY ? INFINITY : log_sum);
      float mean = 0;
      for (int64_t j = i * value_size; j < (i + 1) * value_size; ++j) mean += y_[j] * dy_[j];
      if (p_.dropout == 0) {
        for (int j = 0; j < width_; ++j) drow[j] = scale * row[j] * (drow[j] - mean);
        continue;
      }
      for_each_key(rows, i, [&](int j, bool kept) {
        const float factor = kept ? p_.kept_scale : 0;
        drow[j] = scale * row[j] * (factor * drow[j] - mean);
        row[j] *= factor;
      });
    }
    add_product(width_, value_size, rows.count, transposed(scores_, width_), plain(dy_, value_size),
                dv_);
    add_product(width_, size, rows.count, transposed(dscores_, width_), plain(q_, size), dk_);
    set_product(rows.count, size, width_, plain(dscores_, width_), plain(k_, size), dq_);
    store(p_.dq, rows, size, dq_);
  }

  const Operands& p_;
  Rows keys_{-1, -1, 0, 0};  // what k_ and v_ hold
  Extent extent_{};
  int64_t width_ = 0;  // of scores_ and dscores_
  Floats q_, k_, v_, y_, dq_, dk_, dv_, dy_, scores_, dscores_, mask_;
};

void run_forward(const Operands& p) {
  const int64_t strips = ceil_div(p.queries, kStrip);
  parallel_for(strips * p.batch * p.heads, 1, [&](int64_t first, int64_t end) {
    Worker worker(p);
    for (int64_t i = first; i < end; ++i) {
      worker.forward(i / strips / p.heads, i / strips % p.heads, i % strips * kStrip);
    }
  });
}

// One thread makes all of a key head's sums, so their order is fixed.
void run_backward(const Operands& p) {
  parallel_for(int64_t{p.batch} * p.key_heads, 1, [&](int64_t first, int64_t end) {
    Worker worker(p);
    for (int64_t i = first; i < end; ++i) worker.backward(i / p.key_heads, i % p.key_heads);
  });
}

}  // namespace

Offer cpu_engine(const Task& task, const Device& device) {
  return offer(task.bytes() / device.bytes_per_second + task.flops() / device.fp32_flops,
               [task](const Arguments& args) {
                 (task.backward() ? run_backward : run_forward)(Operands(task, args));
               });
}

}  // namespace cortado::attention
