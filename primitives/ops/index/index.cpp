// Gather and TopK: fields, checks and references.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/common/axis_split.hpp"
#include "ops/index/engines.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

void gather_fields(Gather& p, Fields& f) {
  f.input("table", p.table);
  f.input("indices", p.indices);
  f.output("y", p.y);
}

void gather_backward_fields(GatherBackward& p, Fields& f) {
  f.input("dy", p.dy);
  f.input("indices", p.indices);
  f.output("dtable", p.dtable, p.beta);
  f.setting("beta", p.beta);
}

void top_k_fields(TopK& p, Fields& f) {
  f.input("x", p.x);
  f.output("values", p.values);
  f.output("indices", p.indices);
  f.setting("axis", p.axis);
}

void require_index_type(const Tensor& indices) {
  require(indices.type == DataType::f32 || indices.type == DataType::i32,
          "indices is {}, but must be f32 or i32", to_string(indices.type));
}

void validate_lookup(const char* table_name, const Tensor& table, const Tensor& indices,
                     const char* rows_name, const Tensor& rows) {
  require_floating(table_name, table);
  require(table.rank() == 2, "{} is {}, but must be [V, D]", table_name, to_string(table.sizes));
  require_index_type(indices);
  require(indices.rank() == 1, "indices is {}, but must be a vector", to_string(indices.sizes));
  require_floating(rows_name, rows);
  require_tensor(rows_name, rows, rows.type, {indices.sizes[0], table.sizes[1]});
}

void validate_gather(const Gather& p) { validate_lookup("table", p.table, p.indices, "y", p.y); }

void validate_gather_backward(const GatherBackward& p) {
  validate_lookup("dtable", p.dtable, p.indices, "dy", p.dy);
}

void validate_top_k(const TopK& p) {
  require_floating("x", p.x);
  require(p.axis >= 0 && p.axis < p.x.rank(), "axis is {}, but x is {} and its axes count from 0",
          p.axis, to_string(p.x.sizes));
  require(p.values || p.indices, "there is no output; give values, indices or both");
  const Tensor& output = p.values ? p.values : p.indices;
  require(output.rank() == p.x.rank(), "the output is {}, but must have the rank of x, {}",
          to_string(output.sizes), to_string(p.x.sizes));
  const int64_t length = p.x.sizes[p.axis];
  Dims sizes = p.x.sizes;
  sizes[p.axis] = output.sizes[p.axis];
  require(sizes[p.axis] <= length, "k is {}, but x has only {} values along axis {}", sizes[p.axis],
          length, p.axis);
  if (p.values) {
    require_floating("values", p.values);
    require_tensor("values", p.values, p.values.type, sizes);
  }
  if (p.indices) {
    require_index_type(p.indices);
    require_tensor("indices", p.indices, p.indices.type, sizes);
  }
  require(length <= int64_t{1} << (p.indices.type == DataType::f32 ? 24 : 31),
          "axis {} has {} values, but f32 indices reach 2^24 and i32 indices 2^31", p.axis, length);
}

// Calls visit(element of the rows, element of the table) for the indices that are in range.
template <class Visit>
void for_each_match(const std::vector<double>& indices, const Dims& table, const Visit& visit) {
  for (size_t i = 0; i < indices.size(); ++i) {
    const double row = std::trunc(indices[i]);
    if (!(row >= 0 && row < table[0])) continue;
    for (int64_t j = 0; j < table[1]; ++j) {
      visit(i * table[1] + j, static_cast<int64_t>(row) * table[1] + j);
    }
  }
}

void gather_reference(const Gather& p, Values& values) {
  const std::vector<double>& table = values[p.table];
  std::vector<double>& y = values[p.y];
  y.assign(y.size(), 0);
  for_each_match(values[p.indices], p.table.sizes, [&](int64_t i, int64_t j) { y[i] = table[j]; });
}

void gather_backward_reference(const GatherBackward& p, Values& values) {
  const std::vector<double>& dy = values[p.dy];
  std::vector<double>& dtable = values[p.dtable];
  for (double& value : dtable) value = p.beta == 0 ? 0 : p.beta * value;
  for_each_match(values[p.indices], p.dtable.sizes,
                 [&](int64_t i, int64_t j) { dtable[j] += dy[i]; });
}

void top_k_reference(const TopK& p, Values& values) {
  const AxisSplit s(p.x.sizes, p.axis);
  const AxisSplit top((p.values ? p.values : p.indices).sizes, p.axis);
  const std::vector<double>& x = values[p.x];
  std::vector<int64_t> order(s.length);
  for (int64_t line = 0; line < s.lines(); ++line) {
    std::iota(order.rbegin(), order.rend(), 0);
    std::ranges::stable_sort(order, [&](int64_t i, int64_t j) {
      const double a = x[s.at(line, i)];
      const double b = x[s.at(line, j)];
      return a > b || (std::isnan(a) && !std::isnan(b));
    });
    for (int64_t j = 0; j < top.length; ++j) {
      if (p.values) values[p.values][top.at(line, j)] = x[s.at(line, order[j])];
      if (p.indices) values[p.indices][top.at(line, j)] = order[j];
    }
  }
}

}  // namespace

const Operation& Gather::operation() {
  static const Operation op =
      define<Gather>({.name = "gather",
                      .fields = gather_fields,
                      .validate = validate_gather,
                      .reference = gather_reference,
                      .engines = {
                          {"cpu", DeviceKind::cpu, lookup::cpu_gather},
#if CORTADO_WITH_CUDA
                          {"general", DeviceKind::cuda, lookup::general_gather},
#endif
                      }});
  return op;
}

const Operation& GatherBackward::operation() {
  static const Operation op =
      define<GatherBackward>({.name = "gather_bwd",
                              .fields = gather_backward_fields,
                              .validate = validate_gather_backward,
                              .reference = gather_backward_reference,
                              .engines = {
                                  {"cpu", DeviceKind::cpu, lookup::cpu_gather_backward},
#if CORTADO_WITH_CUDA
                                  {"general", DeviceKind::cuda, lookup::general_gather_backward},
#endif
                              }});
  return op;
}

const Operation& TopK::operation() {
  static const Operation op =
      define<TopK>({.name = "top_k",
                    .fields = top_k_fields,
                    .validate = validate_top_k,
                    .reference = top_k_reference,
                    .engines = {
                        {"cpu", DeviceKind::cpu, lookup::cpu_top_k},
#if CORTADO_WITH_CUDA
                        {"general", DeviceKind::cuda, lookup::general_top_k},
#endif
                    }});
  return op;
}

}  // namespace cortado
