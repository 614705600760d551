// The losses. Each top is one f32, whose gradient is usually just its loss weight.
#include "cortado/index.hpp"
#include "cortado/softmax.hpp"
#include "framework/checkpoint/blobs.hpp"
#include "framework/layer.hpp"

namespace cortado::framework {
namespace {

using namespace formula;
using LossSettings = proto::LossParameter;

// Keeps the logarithm of a probability finite.
constexpr double kLeastProbability = 1e-20;

bool is_constant(const Expression& formula) { return formula.function() == Function::constant; }

std::optional<int64_t> ignored_label(const Forward& f) {
  const LossSettings& settings = f.config().loss_param();
  return settings.has_ignore_label() ? std::optional<int64_t>(settings.ignore_label())
                                     : std::nullopt;
}

// 1 where the label counts, and 0 where it is ignored.
Expression counts(const Forward& f, const Tensor& labels) {
  const auto ignore = ignored_label(f);
  return ignore ? 1 - equal(floor(labels), static_cast<double>(*ignore)) : Expression(1);
}

// What a sum of losses over these labels is divided by.
Expression normalizer(Forward& f, const Tensor& labels, int64_t batch,
                      LossSettings::NormalizationMode mode = LossSettings::VALID) {
  const LossSettings& settings = f.config().loss_param();
  if (settings.has_normalization()) {
    mode = settings.normalization();
  } else if (settings.has_normalize()) {
    mode = settings.normalize() ? LossSettings::VALID : LossSettings::BATCH_SIZE;
  }
  if (mode == LossSettings::NONE) return 1;
  if (mode == LossSettings::BATCH_SIZE) return static_cast<double>(batch);
  if (mode == LossSettings::VALID && ignored_label(f)) return max(f.sum({}, counts(f, labels)), 1);
  return static_cast<double>(labels.count());
}

void set_loss(Forward& f, const Expression& terms, const Expression& divisor) {
  if (is_constant(divisor)) return f.set_top(0, f.sum({}, terms, 1 / divisor.constant()));
  const Tensor total = f.sum({}, terms);
  f.set_top(0, f.compute(total, total / divisor));
}

// A bottom as a matrix with a row for each sample.
Tensor rows_of(Forward& f, int i) {
  const Tensor& x = f.bottom(i);
  require(x.rank() >= 1, "\"{}\" has no axes", f.config().bottom(i));
  return f.reshape(x, {x.sizes[0], count_of(x, 1, x.rank())});
}

// The second bottom in the shape of the first.
Tensor second_like_first(Forward& f) {
  const Tensor &a = f.bottom(0), &b = f.bottom(1);
  require(a.rank() >= 1 && b.rank() >= 1 && a.sizes[0] == b.sizes[0] && a.count() == b.count(),
          "\"{}\" is {} but \"{}\" is {}; they need equally many samples and values",
          f.config().bottom(0), to_string(a.sizes), f.config().bottom(1), to_string(b.sizes));
  return f.reshape(b, a.sizes);
}

// The sizes of x with 1 in place of its classes.
Dims positions_of(const Tensor& x, int axis) {
  Dims sizes = x.sizes;
  sizes[axis] = 1;
  return sizes;
}

Tensor probabilities(Forward& f, const Tensor& x, int axis) {
  Tensor y = Tensor::like(x, DataType::f32);
  f.add(SoftmaxForward{.x = x, .y = y, .axis = axis});
  return y;
}

void softmax_with_loss(Forward& f) {
  const Tensor x = f.bottom(0);
  const int axis = axis_of(x, f.config().softmax_param().axis());
  const CrossEntropySettings settings{axis, ignored_label(f),
                                      f.config().loss_param().label_smoothing()};
  require(settings.smoothing >= 0 && settings.smoothing <= 1,
          "label_smoothing is {}; it must be from 0 to 1", settings.smoothing);
  const Tensor labels = f.indices(1, positions_of(x, axis), x.sizes[axis], settings.ignore);
  const auto losses_of = [&](const Tensor& targets) {
    Tensor losses = Tensor::like(targets);
    f.add(CrossEntropyForward{.x = x, .labels = targets, .losses = losses, .settings = settings});
    return losses;
  };
  Expression losses = losses_of(labels);
  // Mixup: each sample has a second label, which takes a share of its loss.
  Tensor other_labels, share;
  if (f.bottoms() == 3) {
    const Tensor& mixes = f.bottom(2);
    require(mixes.sizes == Dims{labels.count(), 2},
            "\"{}\" is {}, but must be the third top of a data layer, with a row for each label",
            f.config().bottom(2), to_string(mixes.sizes));
    other_labels = f.compute(labels, f.reshape(mixes.slice(1, 0, 1), labels.sizes));
    share = f.reshape(mixes.slice(1, 1, 1), labels.sizes);
    losses = (1 - share) * losses + share * losses_of(other_labels);
  }
  const Expression divisor = normalizer(f, labels, count_of(x, 0, axis));
  set_loss(f, losses, divisor);
  if (f.tops() == 2) f.set_top(1, probabilities(f, x, axis));

  f.on_backward([=](Backward& b) {
    const auto gradient_of = [&](const Tensor& targets) {
      CrossEntropyBackward gradient{
          .x = x, .labels = targets, .dx = Tensor::like(x), .settings = settings};
      const Expression weight = b.top_formula(0);
      if (is_constant(weight) && is_constant(divisor)) {
        gradient.alpha = weight.constant() / divisor.constant();
      } else {
        gradient.dloss = b.compute(Tensor::packed(DataType::f32, {1}), weight / divisor);
      }
      b.add(gradient);
      return gradient.dx;
    };
    Expression dx = gradient_of(labels);
    if (share) dx = (1 - share) * dx + share * gradient_of(other_labels);
    b.set_bottom(0, dx);
  });
}

void sigmoid_cross_entropy(Forward& f) {
  const Tensor x = f.bottom(0), target = second_like_first(f);
  const Expression counted = counts(f, target);
  const Expression divisor = normalizer(f, target, x.sizes[0], LossSettings::BATCH_SIZE);
  set_loss(f, counted * (max(x, 0) - x * target + log1p(exp(-abs(x)))), divisor);
  f.on_backward([=](Backward& b) {
    b.set_bottom(0, counted * (sigmoid(x) - target) * b.top_formula(0) / divisor);
  });
}

void infogain(Forward& f) {
  const proto::InfogainLossParameter& settings = f.config().infogain_loss_param();
  const Tensor bottom = f.bottom(0);
  const int axis = axis_of(bottom, settings.axis());
  const int64_t outer = count_of(bottom, 0, axis), classes = bottom.sizes[axis];
  const int64_t inner = count_of(bottom, axis + 1, bottom.rank());
  require(f.bottoms() == 3 || settings.has_source(),
          "give it its matrix, as a source or a third bottom");
  const Tensor matrix =
      f.bottoms() == 3 ? f.bottom(2) : f.constant(read_blob_file(settings.source()));
  require(matrix.count() == classes * classes, "its matrix is {}, but there are {} classes",
          to_string(matrix.sizes), classes);

  const Tensor p = probabilities(f, f.reshape(bottom, {outer, classes, inner}), 1);
  const Tensor labels = f.indices(1, {outer, 1, inner}, classes, ignored_label(f));
  const Tensor rows = Tensor::packed(DataType::f32, {outer * inner, classes});
  f.add(Gather{.table = f.reshape(matrix, {classes, classes}),
               .indices = f.reshape(labels, {outer * inner}),
               .y = rows});
  const Expression gain =
      counts(f, labels) * rows.reshape({outer, inner, classes})->transpose(1, 2);
  const Expression divisor = normalizer(f, labels, outer);
  set_loss(f, -gain * log(max(p, kLeastProbability)), divisor);
  if (f.tops() == 2) f.set_top(1, f.reshape(p, bottom.sizes));

  f.on_backward([=](Backward& b) {
    const Expression dx = (p * b.sum(labels.sizes, gain) - gain) * b.top_formula(0) / divisor;
    b.set_bottom(0, b.reshape(b.compute(p, dx), bottom.sizes));
  });
}

// For losses of a score for each class of each sample. `of` gives the terms and their derivatives,
// from the scores and a one-hot encoding of the labels.
struct Terms {
  Expression value, slope;
};
void per_class_loss(Forward& f,
                    const std::function<Terms(const Expression&, const Expression&)>& of) {
  const Tensor x = rows_of(f, 0);
  const Dims sizes = f.bottom(0).sizes;
  const auto samples = static_cast<double>(x.sizes[0]);
  const Terms terms = of(x, equal(index(1), floor(f.indices(1, {x.sizes[0], 1}, x.sizes[1]))));
  set_loss(f, terms.value, samples);
  f.on_backward([=](Backward& b) {
    b.set_bottom(0, b.reshape(b.compute(x, terms.slope * b.top_formula(0) / samples), sizes));
  });
}

void multinomial_logistic(Forward& f) {
  per_class_loss(f, [](const Expression& x, const Expression& is_label) {
    const Expression p = max(x, kLeastProbability);
    return Terms{select(is_label, -log(p), 0), select(is_label, -1 / p, 0)};
  });
}

void hinge(Forward& f) {
  const bool squared = f.config().hinge_loss_param().norm() == proto::HingeLossParameter::L2;
  per_class_loss(f, [=](const Expression& x, const Expression& is_label) {
    const Expression sign = 1 - 2 * is_label, margin = max(1 + sign * x, 0);
    return squared ? Terms{margin * margin, 2 * sign * margin} : Terms{margin, sign * (margin > 0)};
  });
}

// Gives the first bottom this gradient, and the second its negative.
void pull_apart(Backward& b, const Expression& gradient, const Tensor& first, const Dims& second) {
  b.set_bottom(0, gradient);
  if (b.wants(1)) b.set_bottom(1, b.reshape(b.compute(first, -gradient), second));
}

void euclidean(Forward& f) {
  const Tensor a = f.bottom(0);
  const Expression difference = a - second_like_first(f);
  const auto samples = static_cast<double>(a.sizes[0]);
  set_loss(f, difference * difference, 2 * samples);
  f.on_backward([=, second = f.bottom(1).sizes](Backward& b) {
    pull_apart(b, difference * b.top_formula(0) / samples, a, second);
  });
}

void contrastive(Forward& f) {
  const proto::ContrastiveLossParameter& settings = f.config().contrastive_loss_param();
  const Tensor a = f.bottom(0);
  const Expression difference = a - second_like_first(f);
  Dims pairs(a.rank(), 1);
  pairs[0] = a.sizes[0];
  require(f.bottom(2).count() == pairs[0], "\"{}\" is {}, but there are {} pairs",
          f.config().bottom(2), to_string(f.bottom(2).sizes), pairs[0]);
  const Expression similar = abs(f.reshape(f.bottom(2), pairs)) >= 1;
  const Expression squared = f.sum(pairs, difference * difference), distance = sqrt(squared);

  const bool legacy = settings.legacy_version();
  const Expression shortfall = max(settings.margin() - (legacy ? squared : distance), 0);
  const auto samples = static_cast<double>(pairs[0]);
  set_loss(f, select(similar, squared, legacy ? shortfall : shortfall * shortfall), 2 * samples);
  f.on_backward([=, second = f.bottom(1).sizes](Backward& b) {
    const Expression push = legacy ? shortfall > 0 : shortfall / (distance + 1e-4);
    pull_apart(b, select(similar, 1, -push) * difference * b.top_formula(0) / samples, a, second);
  });
}

// For the losses that would otherwise pass over a setting that changes the result.
LayerType::Function without_smoothing(const LayerType::Function& loss) {
  return [loss](Forward& f) {
    require(f.config().loss_param().label_smoothing() == 0,
            "label_smoothing applies to SoftmaxWithLoss alone; remove it");
    loss(f);
  };
}

constexpr LayerTraits kLoss = {.bottoms = {2}, .loss = true};
const LayerType kSoftmaxWithLoss("SoftmaxWithLoss", softmax_with_loss,
                                 {.bottoms = {2, 3}, .tops = {1, 2}, .loss = true});
const LayerType kSigmoidLoss("SigmoidCrossEntropyLoss", without_smoothing(sigmoid_cross_entropy),
                             kLoss);
const LayerType kInfogain("InfogainLoss", without_smoothing(infogain),
                          {.bottoms = {2, 3}, .tops = {1, 2}, .loss = true});
const LayerType kMultinomial("MultinomialLogisticLoss", without_smoothing(multinomial_logistic),
                             kLoss);
const LayerType kHinge("HingeLoss", without_smoothing(hinge), kLoss);
const LayerType kEuclidean("EuclideanLoss", without_smoothing(euclidean), kLoss);
const LayerType kContrastive("ContrastiveLoss", without_smoothing(contrastive),
                             {.bottoms = {3}, .loss = true});

}  // namespace
}  // namespace cortado::framework
