// Formula: any expression of the bottoms. Its gradients come from differentiating it.
#include "cortado/formula.hpp"

#include <algorithm>

#include "framework/config/formulas.hpp"
#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

// As in NumPy, the last axes line up.
std::vector<Tensor> lined_up(const Forward& f) {
  int rank = 0;
  for (int i = 0; i < f.bottoms(); ++i) rank = std::max(rank, f.bottom(i).rank());
  std::vector<Tensor> bottoms(f.bottoms());
  for (int i = 0; i < f.bottoms(); ++i)
    bottoms[i] = f.bottom(i).along(rank - f.bottom(i).rank(), rank);
  return bottoms;
}

// It has the type and layout of the first bottom that is as large as it.
Tensor result_like(const Forward& f, const std::vector<Tensor>& bottoms) {
  Dims sizes = bottoms[0].sizes;
  for (int i = 1; i < f.bottoms(); ++i) {
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const int64_t own = bottoms[i].sizes[axis];
      require(own == sizes[axis] || own == 1 || sizes[axis] == 1,
              "\"{}\" is {}, which does not broadcast with {}; the last axes line up, so reshape "
              "it with sizes of 1 for the axes that it lacks",
              f.config().bottom(i), to_string(f.bottom(i).sizes), to_string(sizes));
    }
    std::ranges::transform(sizes, bottoms[i].sizes, sizes.begin(), std::ranges::max);
  }
  const auto whole = std::ranges::find(bottoms, sizes, &Tensor::sizes);
  const auto is_reshaped = [&](int i) {
    return f.bottom(i).rank() != f.bottom(0).rank() && f.bottom(i).count() == f.bottom(0).count();
  };
  for (int i = 1; i < f.bottoms() && whole == bottoms.end(); ++i) {
    require(!is_reshaped(i),
            "\"{}\" is {} and \"{}\" is {}, which would pair their values each with each; give "
            "them as many axes with a Reshape",
            f.config().bottom(0), to_string(f.bottom(0).sizes), f.config().bottom(i),
            to_string(f.bottom(i).sizes));
  }
  return whole != bottoms.end() ? *whole : new_activation(bottoms[0].type, sizes);
}

void formula_layer(Forward& f) {
  using Settings = proto::FormulaParameter;
  const Settings& settings = f.config().formula_param();
  require(settings.has_formula(),
          "give it a formula, as in formula_param {{ formula: \"x0 * x1\" }}");
  const std::vector<Tensor> bottoms = lined_up(f);
  // It is differentiated in names of its own, since one blob may be several bottoms.
  std::vector<Tensor> names(bottoms.size());
  std::ranges::transform(bottoms, names.begin(), [](const Tensor& x) { return Tensor::like(x); });
  const Expression formula = parse_formula_of(names, settings.formula());
  const auto on_bottoms = [=](const Expression& e) {
    return e.substitute([&](const Tensor& read) {
      const auto name = std::ranges::find(names, read);
      return name == names.end() ? read : bottoms[name - names.begin()];
    });
  };

  const bool totals = settings.total() != Settings::NONE;
  const Tensor like = result_like(f, bottoms);
  const DataType type = totals || !f.config().loss_weight().empty() ? DataType::f32
                        : f.config().has_forward_type()             ? f.type()
                                                                    : like.type;
  const Tensor y = f.compute(like, on_bottoms(formula), type);
  const float share = settings.total() == Settings::MEAN ? 1.0F / y.count() : 1;
  f.set_top(0, totals ? f.sum({}, y, share) : y);

  std::vector<Dims> sizes(bottoms.size());
  for (int i = 0; i < f.bottoms(); ++i) sizes[i] = f.bottom(i).sizes;
  f.on_backward([=](Backward& b) {
    const Expression dy = totals ? b.top_formula(0) * share : Expression(b.top(0));
    for (int i = 0; i < b.bottoms(); ++i) {
      const auto slope = b.wants(i)
                             ? formula::derivative(formula, names[i], dy, totals ? Tensor() : y)
                             : std::nullopt;
      if (!slope) continue;
      Tensor dx = slope->same_as(dy) && !totals ? dy.tensor() : b.compute(y, on_bottoms(*slope));
      if (bottoms[i].sizes != y.sizes) dx = b.sum(bottoms[i].sizes, dx);
      b.set_bottom(i, b.reshape(dx, sizes[i]));
    }
  });
}

const LayerType kFormula("Formula", formula_layer, {.bottoms = {1, Count::kMany}});

}  // namespace
}  // namespace cortado::framework
