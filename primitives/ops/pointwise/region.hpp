// What a Region shares with its parts, and with the operations that hold one.
#pragma once

#include "cortado/pointwise.hpp"
#include "plan/operation.hpp"

namespace cortado {

// A line names the outputs y1 and f1, y2 and f2..., and the reductions total1 and term1...
void region_fields(Region& p, Fields& f);

void pointwise_reference(const Pointwise& p, Values& values);
void reduce_reference(const Reduce& p, Values& values);
// It may be empty.
void region_reference(const Region& p, Values& values);

// A Pointwise or a Reduce, if it is no more than that.
Problem simplest(const Region& region);

// Calls `visit` on each of its formulas.
template <class R, class Visit>
void for_each_formula(R& region, const Visit& visit) {
  for (auto& output : region.outputs) visit(output.formula);
  for (auto& reduce : region.reductions) visit(reduce.formula);
}

}  // namespace cortado
