// Pointwise, Reduce and Region: their fields, checks and engines.
#include <algorithm>

#include "formula/loop_nest.hpp"
#include "ops/pointwise/engines.hpp"
#include "ops/pointwise/region.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "plan/text.hpp"
#include "runtime/build_config.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

// A line names the first output y and its formula f; the others are y1 and f1, and so on.
void pointwise_fields(Pointwise& p, Fields& f) {
  f.in_place(Fields::kAny, Fields::kAny);
  if (f.visits_settings()) {
    constexpr int64_t kMost = 1024;
    int64_t count = std::max<int64_t>(std::ssize(p.outputs), 1);
    f.setting("outputs", count);
    require(count >= 1 && count <= kMost, "outputs is {}, but must be from 1 to {}", count, kMost);
    p.outputs.resize(count);
  }
  for (size_t i = 0; i < p.outputs.size(); ++i) {
    const std::string suffix = i == 0 ? "" : std::to_string(i);
    f.output("y" + suffix, p.outputs[i].y);
    f.formula("f" + suffix, p.outputs[i].formula);
  }
}

void reduce_fields(Reduce& p, Fields& f) {
  f.output("y", p.y, p.beta);
  f.formula("f", p.formula);
  f.in_place(Fields::kAny, Fields::kAny);
  f.setting("reduction", p.reduction, {"sum", "max"});
  f.setting("alpha", p.alpha);
  f.setting("beta", p.beta);
}

// Another view of an output's memory would be read after some of it was overwritten.
void require_same_view(const Tensor& y, const Expression& formula) {
  for (const Tensor& x : formula.tensors()) {
    if (!may_overlap(x, y) || (x.count() == 1 && y.count() == 1)) continue;
    bool same = x.type == y.type && x.offset == y.offset && x.sizes == y.sizes;
    for (int axis = 0; same && axis < y.rank(); ++axis) {
      same = y.sizes[axis] == 1 || x.strides[axis] == y.strides[axis];
    }
    require(same, "the output {} is read through another view, {}; give it a buffer of its own",
            to_string(y), to_string(x));
  }
}

void validate_pointwise(const Pointwise& p) {
  require(!p.outputs.empty(), "there is no output");
  for (const Assignment& output : p.outputs) {
    require(static_cast<bool>(output.y), "an output is absent");
    require(output.y.sizes == p.outputs[0].y.sizes,
            "the outputs are {} and {}, but must have the same sizes",
            to_string(p.outputs[0].y.sizes), to_string(output.y.sizes));
    for (const Assignment& other : p.outputs) require_same_view(output.y, other.formula);
  }
  const pointwise::LoopNest checked(p);
}

void validate_reduce(const Reduce& p) {
  require(static_cast<bool>(p.y), "y is absent");
  require_same_view(p.y, p.formula);
  const pointwise::LoopNest checked(p);
}

void validate_region(const Region& p) {
  require(!p.outputs.empty() || !p.reductions.empty(), "there is no output and no reduction");
  require(p.reductions.size() <= Region::kMostReductions, "there are {} reductions; the most is {}",
          p.reductions.size(), Region::kMostReductions);
  if (!p.outputs.empty()) validate_pointwise({p.outputs});
  const Dims sizes = pointwise::formula_sizes(p);
  for (const Reduce& reduce : p.reductions) {
    validate_reduce(reduce);
    require(pointwise::formula_sizes(reduce) == sizes,
            "a reduction runs over {}, but the region over {}",
            to_string(pointwise::formula_sizes(reduce)), to_string(sizes));
    require(reduce.y.sizes == p.reductions[0].y.sizes,
            "the reductions' results are {} and {}, but must have the same sizes",
            to_string(p.reductions[0].y.sizes), to_string(reduce.y.sizes));
    for (const Assignment& output : p.outputs) require_same_view(output.y, reduce.formula);
    for_each_formula(p, [&](const Expression& formula) {
      for (const Tensor& x : formula.tensors()) {
        require(!may_overlap(x, reduce.y),
                "a formula reads {}, which a reduction writes; give that a buffer of its own",
                to_string(x));
      }
    });
  }
}

}  // namespace

void region_fields(Region& p, Fields& f) {
  const auto resize = [&](const char* name, auto& list) {
    constexpr int64_t kMost = 1024;
    int64_t count = std::ssize(list);
    f.setting(name, count);
    require(count >= 0 && count <= kMost, "{} is {}, but must be from 0 to {}", name, count, kMost);
    list.resize(count);
  };
  if (f.visits_settings()) {
    resize("outputs", p.outputs);
    resize("reductions", p.reductions);
  }
  for (size_t i = 0; i < p.outputs.size(); ++i) {
    f.output(fmt::format("y{}", i + 1), p.outputs[i].y);
    f.formula(fmt::format("f{}", i + 1), p.outputs[i].formula);
  }
  for (size_t i = 0; i < p.reductions.size(); ++i) {
    Reduce& reduce = p.reductions[i];
    f.output(fmt::format("total{}", i + 1), reduce.y, reduce.beta);
    f.formula(fmt::format("term{}", i + 1), reduce.formula);
    if (!f.visits_settings()) continue;
    // A line leaves out what has its default, but knows the defaults of no list.
    std::string alpha = reduce.alpha == 1 ? "" : fmt::format("{}", reduce.alpha);
    std::string beta = reduce.beta == 0 ? "" : fmt::format("{}", reduce.beta);
    std::string kind = reduce.reduction == Reduction::sum ? "" : "max";
    f.text(fmt::format("alpha{}", i + 1), alpha);
    f.text(fmt::format("beta{}", i + 1), beta);
    f.text(fmt::format("reduction{}", i + 1), kind);
    require(kind.empty() || kind == "sum" || kind == "max", "reduction{} is '{}'; give sum or max",
            i + 1, kind);
    reduce.alpha = alpha.empty() ? 1 : parse_float(alpha);
    reduce.beta = beta.empty() ? 0 : parse_float(beta);
    reduce.reduction = kind == "max" ? Reduction::max : Reduction::sum;
  }
}

Problem simplest(const Region& region) {
  if (region.reductions.empty()) return Pointwise{region.outputs};
  if (region.outputs.empty() && region.reductions.size() == 1) return region.reductions[0];
  return region;
}

Pointwise assign(const Tensor& y, const Expression& formula) { return {{{y, formula}}}; }

const Operation& Pointwise::operation() {
  static const Operation op =
      define<Pointwise>({.name = "pointwise",
                         .fields = pointwise_fields,
                         .validate = validate_pointwise,
                         .reference = pointwise_reference,
                         .engines = {
                             {"cpu", DeviceKind::cpu, pointwise::cpu_pointwise},
#if CORTADO_WITH_CUDA
                             {"generated", DeviceKind::cuda, pointwise::generated_pointwise},
#endif
                         }});
  return op;
}

const Operation& Reduce::operation() {
  static const Operation op =
      define<Reduce>({.name = "reduce",
                      .fields = reduce_fields,
                      .validate = validate_reduce,
                      .reference = reduce_reference,
                      .engines = {
                          {"cpu", DeviceKind::cpu, pointwise::cpu_reduce},
#if CORTADO_WITH_CUDA
                          {"generated", DeviceKind::cuda, pointwise::generated_reduce},
#endif
                      }});
  return op;
}

const Operation& Region::operation() {
  static const Operation op =
      define<Region>({.name = "region",
                      .fields =
                          [](Region& p, Fields& f) {
                            f.in_place(Fields::kAny, Fields::kAny);
                            region_fields(p, f);
                          },
                      .validate = validate_region,
                      .reference = region_reference,
                      .engines = {
                          {"cpu", DeviceKind::cpu, pointwise::cpu_region},
#if CORTADO_WITH_CUDA
                          {"generated", DeviceKind::cuda, pointwise::generated_region},
#endif
                      }});
  return op;
}

}  // namespace cortado
