#include "formula/cpu_evaluator.hpp"

#include <algorithm>

#include "formula/random.hpp"
#include "ops/common/cpu_math.hpp"
#include "ops/common/lines.hpp"
#include "runtime/parallel.hpp"

namespace cortado::pointwise {
namespace {

// y may be one of the arguments.
CORTADO_VECTORIZED void compute(Function function, int64_t n, const float* as, const float* bs,
                                const float* cs, float* y) {
#define CORTADO_CASE(name, value)                                   \
  case Function::name:                                              \
    _Pragma("omp simd") for (int64_t i = 0; i < n; ++i) {           \
      [[maybe_unused]] const float a = as[i], b = bs[i], c = cs[i]; \
      y[i] = (value);                                               \
    }                                                               \
    break
  switch (function) {
    CORTADO_CASE(negate, -a);
    CORTADO_CASE(abs, fabsf(a));
    CORTADO_CASE(exp, expf(a));
    CORTADO_CASE(expm1, expm1f(a));
    CORTADO_CASE(log, logf(a));
    CORTADO_CASE(log1p, log1pf(a));
    CORTADO_CASE(sqrt, sqrtf(a));
    CORTADO_CASE(rsqrt, 1 / sqrtf(a));
    CORTADO_CASE(tanh, tanhf(a));
    CORTADO_CASE(sigmoid, 1 / (1 + expf(-a)));
    CORTADO_CASE(erf, erff(a));
    CORTADO_CASE(cos, cosf(a));
    CORTADO_CASE(floor, floorf(a));
    CORTADO_CASE(add, a + b);
    CORTADO_CASE(subtract, a - b);
    CORTADO_CASE(multiply, a * b);
    CORTADO_CASE(divide, a / b);
    CORTADO_CASE(min, a < b || a != a ? a : b);
    CORTADO_CASE(max, a > b || a != a ? a : b);
    CORTADO_CASE(pow, powf(a, b));
    CORTADO_CASE(less, a < b ? 1.0F : 0.0F);
    CORTADO_CASE(less_equal, a <= b ? 1.0F : 0.0F);
    CORTADO_CASE(equal, a == b ? 1.0F : 0.0F);
    CORTADO_CASE(select, a != 0 ? b : c);
    default: break;
  }
#undef CORTADO_CASE
}

[[gnu::flatten]] CORTADO_VECTORIZED void draw(int64_t n, uint64_t origin, int64_t first,
                                              int64_t step, float* y) {
  for (int64_t i = 0; i < n; ++i) y[i] = random_at(origin, first + i * step);
}

void load_run(DataType type, const void* from, int64_t step, float* to, int64_t n) {
  if (step != 0) return to_floats(type, from, step, to, n);
  to_floats(type, from, 1, to, 1);
  std::fill_n(to, n, float{*to});
}

}  // namespace

Blocking::Blocking(const LoopNest& nest)
    : row_loop(nest.loops() - (nest.vector_loop == nest.loops() - 1 ? 2 : 1)),
      column_loop(nest.vector_loop),
      extents(nest.loops(), 1) {
  const Dims& sizes = nest.sizes;
  extents[column_loop] = std::clamp<int64_t>(sizes[column_loop], 1, kElements);
  extents[row_loop] = std::clamp<int64_t>(sizes[row_loop], 1, kElements / extents[column_loop]);
  for (int loop = 0; loop < nest.loops(); ++loop) {
    counts.push_back(ceil_div(sizes[loop], extents[loop]));
  }
}

Evaluator::Evaluator(const LoopNest& nest, const Blocking& blocking, const Arguments& arguments)
    : nest_(nest),
      blocking_(blocking),
      offsets_(nest.cursors.size()),
      registers_(nest.code.size()) {
  for (const Cursor& cursor : nest.cursors) bases_.push_back(arguments.data(cursor.tensor));
  for (size_t i = 0; i < registers_.size(); ++i) {
    const Instruction& instruction = nest.code[i];
    Register& r = registers_[i];
    r.storage.assign(product(blocking.extents), instruction.constant);
    r.values = r.storage.data();
    if (instruction.function != Function::uniform) continue;
    const auto* words = arguments.data<uint32_t>(instruction.key);
    const int64_t step = instruction.key.strides[0];
    r.random_origin = random_origin({words[0], words[step], words[2 * step], words[3 * step]},
                                    instruction.salt, nest.sample_size);
  }
}

void Evaluator::move_to(int64_t block) {
  std::ranges::fill(offsets_, 0);
  for (int loop = nest_.loops() - 1; loop >= 0; --loop) {
    const int64_t extent = blocking_.extents[loop];
    const int64_t count = blocking_.counts[loop];
    const int64_t first = count > 1 ? split_index(block, count) * extent : 0;
    const int64_t length = std::min(extent, nest_.sizes[loop] - first);
    if (loop == blocking_.row_loop) rows_ = length;
    if (loop == blocking_.column_loop) columns_ = length;
    for (size_t i = 0; i < offsets_.size(); ++i) {
      offsets_[i] += first * nest_.cursors[i].strides[loop];
    }
  }
}

void* Evaluator::address(int cursor) const {
  return static_cast<std::byte*>(bases_[cursor]) +
         offsets_[cursor] * size_of(nest_.cursors[cursor].tensor.type);
}

// Whether the block is one run with a single stride.
bool Evaluator::is_consecutive(const Cursor& cursor) const {
  return rows_ == 1 ||
         cursor.strides[blocking_.row_loop] == cursor.strides[blocking_.column_loop] * columns_;
}

const float* Evaluator::load(int index, float* target) {
  const Instruction& instruction = nest_.code[index];
  const Cursor& cursor = nest_.cursors[instruction.cursor];
  const DataType type = cursor.tensor.type;
  const int64_t offset = offsets_[instruction.cursor];
  const int64_t row_step = cursor.strides[blocking_.row_loop];
  const int64_t step = cursor.strides[blocking_.column_loop];
  const int64_t runs = is_consecutive(cursor) ? 1 : rows_;
  const int64_t n = runs == 1 ? rows_ * columns_ : columns_;
  // With several outputs, one could overwrite this memory before another is copied from it.
  if (type == DataType::f32 && runs == 1 && step == 1 && nest_.results.size() == 1) {
    return static_cast<const float*>(address(instruction.cursor));
  }
  Register& r = registers_[index];
  if (r.offset == offset && r.rows == rows_ && r.columns == columns_) return target;
  r.offset = offset;
  r.rows = rows_;
  r.columns = columns_;
  for (int64_t run = 0; run < runs; ++run) {
    float* to = target + run * n;
    const int64_t first = offset + run * row_step;
    if (instruction.function == Function::tensor) {
      const auto* base = static_cast<const std::byte*>(bases_[instruction.cursor]);
      load_run(type, base + first * size_of(type), step, to, n);
    } else if (instruction.function == Function::uniform) {
      draw(n, r.random_origin, first, step, to);
    } else {
      for (int64_t i = 0; i < n; ++i) to[i] = static_cast<float>(first + i * step);
    }
  }
  return target;
}

// The last instruction computes into `last_target`, if that is given and it is arithmetic.
void Evaluator::run(float* last_target) {
  for (size_t i = 0; i < registers_.size(); ++i) {
    const Instruction& instruction = nest_.code[i];
    const std::vector<int>& arguments = instruction.arguments;
    float* target = registers_[i].storage.data();
    if (instruction.cursor >= 0) {
      registers_[i].values = load(i, target);
    } else if (!arguments.empty()) {
      if (last_target != nullptr && i + 1 == registers_.size()) target = last_target;
      compute(instruction.function, rows_ * columns_, registers_[arguments.front()].values,
              registers_[arguments[arguments.size() / 2]].values,
              registers_[arguments.back()].values, target);
      registers_[i].values = target;
    }
  }
}

const float* Evaluator::evaluate() {
  run(nullptr);
  return registers_[nest_.results[0]].values;
}

void Evaluator::assign() {
  const Cursor& first = nest_.cursors[0];
  const bool in_place = nest_.results.size() == 1 && first.tensor.type == DataType::f32 &&
                        first.strides[blocking_.column_loop] == 1 && is_consecutive(first);
  run(in_place ? static_cast<float*>(address(0)) : nullptr);
  for (size_t i = 0; i < nest_.results.size(); ++i) {
    const Cursor& y = nest_.cursors[i];
    const float* values = registers_[nest_.results[i]].values;
    if (values == address(i)) continue;
    const int64_t runs = is_consecutive(y) ? 1 : rows_;
    const int64_t n = runs == 1 ? rows_ * columns_ : columns_;
    const int64_t row_bytes = y.strides[blocking_.row_loop] * size_of(y.tensor.type);
    for (int64_t run = 0; run < runs; ++run) {
      from_floats(y.tensor.type, values + run * n,
                  static_cast<std::byte*>(address(i)) + run * row_bytes,
                  y.strides[blocking_.column_loop], n);
    }
  }
}

}  // namespace cortado::pointwise
