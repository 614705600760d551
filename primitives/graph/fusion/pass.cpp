#include "graph/fusion/pass.hpp"

#include <algorithm>

#include "cortado/pool.hpp"
#include "formula/canonical.hpp"
#include "formula/loop_nest.hpp"
#include "graph/fusion/matching.hpp"
#include "graph/views.hpp"
#include "ops/conv/fused.hpp"
#include "ops/matmul/as_convolution.hpp"
#include "ops/pointwise/region.hpp"
#include "ops/pool/global.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

// Counts the formula as a tree, and stops once the budget is spent.
bool fits(const Expression& formula, int& budget) {
  if (--budget < 0) return false;
  return std::ranges::all_of(formula.arguments(),
                             [&](const Expression& argument) { return fits(argument, budget); });
}

// Each is written so that what depends on the channel alone stands together. cpu_batch_norm.cpp
// rounds in the same order.
Region as_region(const BatchNormForward& p) {
  const int rank = p.x.rank();
  Expression y = (p.x - along(p.mean, 1, rank)) * along(gain(p), 1, rank);
  if (p.shift) y = y + along(p.shift, 1, rank);
  if (p.addend) y = y + p.addend;
  return {{{p.y, formula::activate(p.activation, y)}}};
}

Region as_region(const BatchNormSums& p) {
  const int rank = p.x.rank();
  const Expression normalized =
      (p.x - along(p.mean, 1, rank)) * along(inverse_deviation(p), 1, rank);
  return {.reductions = {{p.dshift.along(1, rank), p.dy},
                         {p.dscale.along(1, rank), p.dy * normalized}}};
}

Region as_region(const BatchNormBackward& p) {
  const int rank = p.x.rank();
  const double share = static_cast<double>(p.mean.count()) / static_cast<double>(p.x.count());
  const Expression level = along(p.dshift * share, 1, rank);
  const Expression slope = along(p.dscale * inverse_deviation(p) * share, 1, rank);
  const Expression centred = p.x - along(p.mean, 1, rank);
  return {{{p.dx, (p.dy - level - centred * slope) * along(gain(p), 1, rank)}}};
}

std::optional<Region> norm_region(const Node& node) {
  if (const auto* p = node.as<BatchNormForward>(); p != nullptr && !p->mask) return as_region(*p);
  if (const auto* p = node.as<BatchNormSums>(); p != nullptr && !p->mask && !p->g)
    return as_region(*p);
  if (const auto* p = node.as<BatchNormBackward>(); p != nullptr && !p->mask) return as_region(*p);
  return std::nullopt;
}

std::optional<Region> pool_region(const Node& node) {
  if (const auto* p = node.as<PoolForward>()) {
    if (const auto mean = as_reduce(*p)) return Region{.reductions = {*mean}};
  } else if (const auto* spread = node.as<PoolBackward>()) {
    if (const auto share = global_share(spread->geometry, spread->dx))
      return Region{{{spread->dx, spread->dy * *share}}};
  }
  return std::nullopt;
}

// Calls visit(fused problem) for a convolution of one of the passes `Fused...`, plain or not.
template <class... Fused, class Visit>
auto visit_fused(const Problem& problem, const Visit& visit) {
  std::common_type_t<decltype(visit(Fused{}))...> result;
  const auto attempt = [&]<class F>(const F* fused) {
    if (fused != nullptr) result = visit(*fused);
    if (const auto* plain = problem.as<decltype(F::conv)>()) result = visit(F{.conv = *plain});
  };
  (attempt(problem.as<Fused>()), ...);
  return result;
}

Tensor& result_of(FusedConvForward& p) { return p.conv.y; }
Tensor& result_of(FusedConvBackwardData& p) { return p.conv.dx; }
// Whether it takes something of its result that a formula cannot say.
bool is_finished(const FusedConvForward& p) { return p.mean || p.mask || p.conv.beta != 0; }
bool is_finished(const FusedConvBackwardData& p) { return p.dshift || p.mask || p.conv.beta != 0; }

std::optional<FormulaPass> product_pass(const Problem& problem) {
  return visit_fused<FusedConvForward, FusedConvBackwardData>(
      problem, [](auto fused) -> std::optional<FormulaPass> {
        if (is_finished(fused)) return std::nullopt;
        Region region = fused.formulas.also;
        region.outputs.insert(region.outputs.begin(), {result_of(fused), fused.formulas.result});
        return FormulaPass{region, fused};
      });
}

}  // namespace

std::optional<FormulaPass> FormulaPass::of(const Program& program, const Node& node) {
  if (const auto* p = node.as<Pointwise>()) return FormulaPass{{.outputs = p->outputs}};
  if (const auto* p = node.as<Reduce>()) return FormulaPass{{.reductions = {*p}}};
  if (const auto* p = node.as<Region>()) return FormulaPass{*p};
  // On the CPU no bit depends on whether these become formulas, which holds only if nothing rounds.
  const auto is_f32 = [](const Operand& operand) { return operand.tensor.type == DataType::f32; };
  if (!program.device().is_cuda() && !std::ranges::all_of(node.operands, is_f32))
    return std::nullopt;
  if (const auto region = norm_region(node)) return FormulaPass{*region};
  if (const auto region = pool_region(node)) return FormulaPass{*region};
  if (!program.device().is_cuda()) return std::nullopt;  // the CPU's products take no formulas
  return product_pass(as_convolution(node.problem).value_or(node.problem));
}

std::optional<Problem> FormulaPass::problem() const {
  if (region.outputs.empty() && (product || region.reductions.empty())) return std::nullopt;
  if (!product) return simplest(region);
  return visit_fused<FusedConvForward, FusedConvBackwardData>(
      *product, [&](auto fused) -> std::optional<Problem> {
        const Assignment& first = region.outputs[0];
        if (first.y.type != result_of(fused).type) return std::nullopt;
        result_of(fused) = first.y;
        fused.formulas.result = first.formula;
        fused.formulas.also = {{region.outputs.begin() + 1, region.outputs.end()},
                               region.reductions};
        return fused;
      });
}

Dims FormulaPass::domain() const { return pointwise::formula_sizes(region); }

bool FormulaPass::is_modest() const {
  // Past this many nodes a merged formula is bound by arithmetic.
  int budget = 400;
  constexpr size_t kMostOperands = 14;
  bool short_enough = true;
  for_each_formula(region, [&](const Expression& formula) {
    short_enough = short_enough && fits(formula, budget);
  });
  return short_enough && Problem(region).operands().size() <= kMostOperands;
}

bool FormulaPass::uses_positions() const {
  bool found = false;
  for_each_formula(region, [&](const Expression& e) { found |= depends_on_position(e); });
  return found;
}

bool FormulaPass::realign(const Tensor& read, const Tensor& written) {
  if (read == written) return true;
  if (product || uses_positions() || read.sizes != domain()) return false;
  const std::optional<Problem> moved = realigned(Problem(region), read, written);
  if (moved) region = *moved->as<Region>();
  return moved.has_value();
}

void FormulaPass::inline_values(const std::vector<Assignment>& values) {
  for_each_formula(region, [&](Expression& formula) {
    formula = formula.substitute([&](const Tensor& input) {
      const auto found = std::ranges::find(values, input, &Assignment::y);
      return found == values.end() ? Expression(input) : found->formula;
    });
  });
}

bool has_operand_over(const Problem& problem, const Tensor& tensor) {
  return std::ranges::any_of(problem.operands(), [&](const Operand& operand) {
    return may_overlap(operand.tensor, tensor);
  });
}

std::optional<Problem> with_prologue(const Problem& problem, const Assignment& value) {
  const std::vector<Tensor> inputs = value.formula.tensors();
  const auto image = std::ranges::find(inputs, value.y.sizes, &Tensor::sizes);
  if (image == inputs.end() || image->type != value.y.type) return std::nullopt;
  const Expression prologue = value.formula.substitute(
      [&](const Tensor& input) { return input == *image ? given() : Expression(input); });
  return visit_fused<FusedConvForward, FusedConvBackwardFilter>(
      problem, [&](auto fused) -> std::optional<Problem> {
        if (fused.conv.x != value.y) return std::nullopt;
        fused.conv.x = *image;
        fused.formulas.prologue = applied(fused.formulas.prologue, prologue);
        const Problem changed = fused;
        return has_operand_over(changed, value.y) ? std::nullopt : std::optional(changed);
      });
}

}  // namespace cortado
