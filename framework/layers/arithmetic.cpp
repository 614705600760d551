// Layers that combine blobs value by value, or sum them.
#include "framework/fillers.hpp"
#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

using formula::select;

// What Scale multiplies by or Bias adds: the second bottom if there is one, else a parameter. Its
// axes line up with some of the first bottom's.
struct Coefficient {
  Coefficient(Forward& f, int given_axis, int axes, const proto::FillerParameter& filler) {
    const Tensor& x = f.bottom(0);
    if (f.bottoms() == 2) {
      value = f.bottom(1);
      axis = value.rank() == 0 ? 0 : axis_of(x, given_axis);
      const bool fits = axis + value.rank() <= x.rank() &&
                        std::equal(value.sizes.begin(), value.sizes.end(), x.sizes.begin() + axis);
      require(fits,
              "its second bottom ({}) does not match the first ({}) from axis {}; change axis",
              to_string(value.sizes), to_string(x.sizes), axis);
    } else {
      axis = axes == 0 ? 0 : axis_of(x, given_axis);
      require(axes >= -1 && axis + axes <= x.rank(), "num_axes {} from axis {} does not fit {}",
              axes, axis, to_string(x.sizes));
      const auto first = x.sizes.begin() + axis;
      parameter = f.parameter({first, axes == -1 ? x.sizes.end() : first + axes}, filler);
      value = parameter.value;
    }
    aligned = value.along(axis, x.rank());
  }

  // Its gradient is the formula's sum over the other axes.
  void record_gradient(Backward& b, const Expression& formula) const {
    if (parameter.value) {
      b.sum_into(parameter, formula, axis, aligned.rank());
    } else if (b.wants(1)) {
      b.set_bottom(1, b.reshape(b.sum(aligned.sizes, formula), value.sizes));
    }
  }

  Parameter parameter;
  Tensor value;
  Tensor aligned;
  int axis = 0;
};

void scale(Forward& f) {
  const proto::ScaleParameter& settings = f.config().scale_param();
  const Tensor x = f.bottom(0);
  const Coefficient factor(f, settings.axis(), settings.num_axes(),
                           settings.has_filler() ? settings.filler() : constant_filler(1));
  Expression y = x * factor.aligned;
  Parameter bias;
  if (settings.bias_term()) {
    bias = f.parameter(factor.value.sizes, settings.bias_filler());
    y = y + bias.value.along(factor.axis, x.rank());
  }
  f.set_top(0, f.compute(x, y));
  f.on_backward([=](Backward& b) {
    const Tensor dy = b.top(0);
    factor.record_gradient(b, dy * x);
    if (bias.value) b.sum_into(bias, dy, factor.axis, x.rank());
    b.set_bottom(0, dy * factor.aligned);
  });
}

void bias(Forward& f) {
  const proto::BiasParameter& settings = f.config().bias_param();
  const Coefficient term(f, settings.axis(), settings.num_axes(), settings.filler());
  f.set_top(0, f.compute(f.bottom(0), f.bottom(0) + term.aligned));
  f.on_backward([=](Backward& b) {
    term.record_gradient(b, b.top(0));
    b.set_bottom(0, b.top(0));
  });
}

// a[n, c] * x + y, the end of a squeeze-and-excitation block.
void axpy(Forward& f) {
  const Tensor gate = f.bottom(0), x = f.bottom(1), y = f.bottom(2);
  require(x.sizes == y.sizes && x.rank() >= 2 && gate.rank() >= 2 && gate.sizes[0] == x.sizes[0] &&
              gate.count() == count_of(x, 0, 2),
          "its bottoms are {}, {} and {}; it takes NxC, and then two alike of NxC...",
          to_string(gate.sizes), to_string(x.sizes), to_string(y.sizes));
  const Tensor a = f.reshape(gate, {x.sizes[0], x.sizes[1]}).along(0, x.rank());
  f.set_top(0, f.compute(x, a * x + y));
  f.on_backward([=](Backward& b) {
    const Tensor dy = b.top(0);
    b.set_bottom(0, b.reshape(b.sum(a.sizes, dy * x), gate.sizes));
    b.set_bottom(1, dy * a);
    b.set_bottom(2, dy);
  });
}

// Folds the terms with `combine`. Long lists go through stored partial results, which keeps each
// formula small.
Tensor fold(LayerCalls& calls, const Tensor& like, const std::vector<Expression>& terms,
            const std::function<Expression(const Expression&, const Expression&)>& combine) {
  constexpr size_t kTermsPerPass = 8;
  Expression result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    if (i % kTermsPerPass == 0) result = calls.compute(like, result, DataType::f32);
    result = combine(result, terms[i]);
  }
  return calls.compute(like, result);
}

void eltwise(Forward& f) {
  using Settings = proto::EltwiseParameter;
  const Settings& settings = f.config().eltwise_param();
  const int count = f.bottoms();
  const Tensor like = f.bottom(0);
  require(settings.coeff().empty() || settings.coeff_size() == count,
          "it has {} coeff for {} bottoms; give one for each, or none", settings.coeff_size(),
          count);
  require(settings.coeff().empty() || settings.operation() == Settings::SUM,
          "coeff applies to SUM alone; remove it");
  const auto weighted = [coeff = settings.coeff()](int i, const Expression& x) {
    return coeff.empty() || coeff[i] == 1 ? x : coeff[i] * x;
  };
  std::vector<Expression> terms;
  for (int i = 0; i < count; ++i) {
    require(f.bottom(i).sizes == like.sizes,
            "\"{}\" is {} but \"{}\" is {}; its bottoms must be alike", f.config().bottom(0),
            to_string(like.sizes), f.config().bottom(i), to_string(f.bottom(i).sizes));
    terms.push_back(weighted(i, f.bottom(i)));
  }

  if (settings.operation() == Settings::SUM) {
    f.set_top(0, fold(f, like, terms, std::plus()));
    f.on_backward([=](Backward& b) {
      for (int i = 0; i < count; ++i) b.set_bottom(i, weighted(i, b.top(0)));
    });
  } else if (settings.operation() == Settings::PROD) {
    f.set_top(0, fold(f, like, terms, std::multiplies()));
    f.on_backward([=](Backward& b) {
      for (int i = 0; i < count; ++i) {
        std::vector<Expression> others = terms;
        others[i] = b.top(0);
        b.set_bottom(i, fold(b, like, others, std::multiplies()));
      }
    });
  } else {
    f.set_top(0, fold(f, like, terms, formula::max));
    f.on_backward([=](Backward& b) {
      // Of equal values Caffe prefers the second bottom to the first, and then the earlier one.
      Expression best = formula::max(terms[0], terms[1]), winner = 1 - (terms[0] > terms[1]);
      for (int i = 2; i < count; ++i) {
        winner = b.compute(like, select(terms[i] > best, i, winner), DataType::f32);
        best = b.compute(like, formula::max(best, terms[i]), DataType::f32);
      }
      for (int i = 0; i < count; ++i)
        b.set_bottom(i, select(formula::equal(winner, i), b.top(0), 0));
    });
  }
}

void reduction(Forward& f) {
  using Settings = proto::ReductionParameter;
  const Settings& settings = f.config().reduction_param();
  const Tensor x = f.bottom(0);
  const int axis = axis_of(x, settings.axis());
  const Dims kept(x.sizes.begin(), x.sizes.begin() + axis);
  Dims reduced = kept;
  reduced.resize(x.rank(), 1);

  Expression term = x, slope = 1;
  float factor = settings.coeff();
  if (settings.operation() == Settings::MEAN) factor /= count_of(x, axis, x.rank());
  if (settings.operation() == Settings::ASUM) {
    term = formula::abs(x);
    slope = (x > 0) - (x < 0);
  } else if (settings.operation() == Settings::SUMSQ) {
    term = x * x;
    slope = 2 * x;
  }
  f.set_top(0, f.reshape(f.sum(reduced, term, factor), kept));
  f.on_backward(
      [=](Backward& b) { b.set_bottom(0, factor * slope * b.reshape(b.top(0), reduced)); });
}

const LayerType kScale("Scale", scale, {.bottoms = {1, 2}});
const LayerType kBias("Bias", bias, {.bottoms = {1, 2}});
const LayerType kAxpy("Axpy", axpy, {.bottoms = {3}});
const LayerType kEltwise("Eltwise", eltwise, {.bottoms = {2, Count::kMany}});
const LayerType kReduction("Reduction", reduction);

}  // namespace
}  // namespace cortado::framework
