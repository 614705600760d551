// The losses. Each top is one f32, whose gradient is usually just its loss weight.
#include <algorithm>
#include <cfloat>
#include <cmath>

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

// Each class that has records gets the same weight in all, and the mean over the records is 1.
Array balancing_weights(const Forward& f, int64_t classes) {
  const std::map<int, int64_t> counts = f.label_counts(1);
  require(!counts.empty(),
          "balance_classes needs labels from a Data or ImageData layer with one class for each "
          "image; give class_weight instead");
  double records = 0;
  for (const auto& [label, count] : counts) records += count;
  Array weights{{classes}, std::vector<float>(classes)};
  for (const auto& [label, count] : counts) {
    if (label >= 0 && label < classes) weights.values[label] = records / count / counts.size();
  }
  return weights;
}

// The class weights along this axis of x, or an absent tensor if there are none.
Tensor class_weights(Forward& f, const Tensor& x, int axis) {
  const auto& weights = f.config().loss_param().class_weight();
  if (f.config().loss_param().balance_classes()) {
    require(weights.empty(), "give class_weight or balance_classes, not both");
    if (f.training()) return f.constant(balancing_weights(f, x.sizes[axis])).along(axis, x.rank());
  }
  if (weights.empty()) return {};
  require(weights.size() == x.sizes[axis],
          "it has {} class_weight for {} classes; give one for each, in the order of their labels",
          weights.size(), x.sizes[axis]);
  for (const float weight : weights)
    require(weight >= 0 && std::isfinite(weight), "a class_weight is {}; it must be 0 or more",
            weight);
  require(std::ranges::max(weights) > 0,
          "every class_weight is 0, so no class would be learnt; raise one, or remove them");
  return f.constant({{weights.size()}, {weights.begin(), weights.end()}}).along(axis, x.rank());
}

// What a sum of losses over these labels is divided by. Labels that do not weigh the same have the
// sum of `weights` in place of their number.
Expression normalizer(Forward& f, const Tensor& labels, int64_t batch,
                      LossSettings::NormalizationMode mode = LossSettings::VALID,
                      const std::optional<Expression>& weights = {}) {
  const LossSettings& settings = f.config().loss_param();
  if (settings.has_normalization()) {
    mode = settings.normalization();
  } else if (settings.has_normalize()) {
    mode = settings.normalize() ? LossSettings::VALID : LossSettings::BATCH_SIZE;
  }
  if (mode == LossSettings::NONE) return 1;
  if (mode == LossSettings::BATCH_SIZE) return static_cast<double>(batch);
  if (mode == LossSettings::VALID && weights) return max(f.sum({}, *weights), kLeastProbability);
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

// With mixup, each sample has a second label, which takes a share of its loss.
struct Labels {
  Tensor own, other, share;
};

Labels labels_of(Forward& f, const Tensor& x, int axis) {
  const Tensor own = f.indices(1, positions_of(x, axis), x.sizes[axis], ignored_label(f));
  if (f.bottoms() < 3) return {own};
  const Tensor& mixes = f.bottom(2);
  require(mixes.sizes == Dims{own.count(), 2},
          "\"{}\" is {}, but must be the third top of a data layer, with a row for each label",
          f.config().bottom(2), to_string(mixes.sizes));
  return {own, f.compute(own, f.reshape(mixes.slice(1, 0, 1), own.sizes)),
          f.reshape(mixes.slice(1, 1, 1), own.sizes)};
}

Expression one_hot(const Forward& f, const Tensor& labels, int axis) {
  return counts(f, labels) * equal(index(axis), floor(labels));
}

// As PyTorch's: the weights multiply the target of each class, smoothed or not.
void weighted_cross_entropy(Forward& f, int axis, const Labels& labels, const Tensor& weights) {
  const Tensor x = f.bottom(0), log_p = Tensor::like(x, DataType::f32);
  f.add(SoftmaxForward{.x = x, .y = log_p, .axis = axis, .log = true});
  Expression hot = one_hot(f, labels.own, axis), counted = counts(f, labels.own);
  if (labels.share) {
    hot = (1 - labels.share) * hot + labels.share * one_hot(f, labels.other, axis);
    counted = (1 - labels.share) * counted + labels.share * counts(f, labels.other);
  }
  const double smoothing = f.config().loss_param().label_smoothing();
  const Expression target = weights * ((1 - smoothing) * hot + smoothing / x.sizes[axis] * counted);
  const Expression divisor =
      normalizer(f, labels.own, count_of(x, 0, axis), LossSettings::VALID, weights * hot);
  set_loss(f, -target * max(log_p, std::log(FLT_MIN)), divisor);
  if (f.tops() == 2) f.set_top(1, f.compute(log_p, exp(log_p)));
  f.on_backward([=](Backward& b) {
    b.set_bottom(
        0, (exp(log_p) * b.sum(labels.own.sizes, target) - target) * b.top_formula(0) / divisor);
  });
}

void softmax_with_loss(Forward& f) {
  const Tensor x = f.bottom(0);
  const int axis = axis_of(x, f.config().softmax_param().axis());
  const CrossEntropySettings settings{axis, ignored_label(f),
                                      f.config().loss_param().label_smoothing()};
  require(settings.smoothing >= 0 && settings.smoothing <= 1,
          "label_smoothing is {}; it must be from 0 to 1", settings.smoothing);
  const Labels labels = labels_of(f, x, axis);
  if (const Tensor weights = class_weights(f, x, axis))
    return weighted_cross_entropy(f, axis, labels, weights);
  const auto losses_of = [&](const Tensor& targets) {
    Tensor losses = Tensor::like(targets);
    f.add(CrossEntropyForward{.x = x, .labels = targets, .losses = losses, .settings = settings});
    return losses;
  };
  Expression losses = losses_of(labels.own);
  if (labels.share) losses = (1 - labels.share) * losses + labels.share * losses_of(labels.other);
  const Expression divisor = normalizer(f, labels.own, count_of(x, 0, axis));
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
    Expression dx = gradient_of(labels.own);
    if (labels.share) dx = (1 - labels.share) * dx + labels.share * gradient_of(labels.other);
    b.set_bottom(0, dx);
  });
}

void sigmoid_cross_entropy(Forward& f) {
  const Tensor x = f.bottom(0), target = second_like_first(f);
  const Expression counted = counts(f, target);
  const Expression divisor = normalizer(f, target, x.sizes[0], LossSettings::BATCH_SIZE);
  Expression terms = max(x, 0) - x * target + log1p(exp(-abs(x))), slope = sigmoid(x) - target;
  if (const Tensor weights = class_weights(f, x, std::min(x.rank() - 1, 1))) {
    const Expression extra = (weights - 1) * target;  // times -log(sigmoid(x))
    terms = terms + extra * (max(-x, 0) + log1p(exp(-abs(x))));
    slope = slope - extra * sigmoid(-x);
  }
  set_loss(f, counted * terms, divisor);
  f.on_backward(
      [=](Backward& b) { b.set_bottom(0, counted * slope * b.top_formula(0) / divisor); });
}

void dice(Forward& f) {
  const Tensor x = f.bottom(0);
  const float smooth = f.config().dice_loss_param().smooth();
  require(smooth > 0, "smooth is {}; it must be above 0", smooth);
  require(x.rank() >= 2 && x.sizes[1] >= 2,
          "\"{}\" is {}, but needs a score for each of two or more classes on axis 1",
          f.config().bottom(0), to_string(x.sizes));
  const Tensor labels = labels_of(f, x, 1).own, p = probabilities(f, x, 1);
  const Expression hot = one_hot(f, labels, 1), counted = counts(f, labels);
  Dims by_class(x.rank(), 1);
  by_class[1] = x.sizes[1];
  const Expression overlap = 2 * f.sum(by_class, p * hot) + smooth;
  const Expression total = f.sum(by_class, counted * p + hot) + smooth;
  const Tensor weights = class_weights(f, x, 1);
  const Expression share =
      weights ? weights / max(f.sum({}, weights), kLeastProbability) : Expression(1.0 / x.sizes[1]);
  set_loss(f, share * (1 - overlap / total), 1);
  f.on_backward([=](Backward& b) {
    const Expression dp = share * (counted * overlap / total - 2 * hot) / total;
    b.set_bottom(0, p * (dp - b.sum(labels.sizes, p * dp)) * b.top_formula(0));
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
    require(!f.config().loss_param().balance_classes(),
            "balance_classes applies to SoftmaxWithLoss alone; remove it");
    loss(f);
  };
}

LayerType::Function without_weights_or_smoothing(const LayerType::Function& loss) {
  return without_smoothing([loss](Forward& f) {
    require(f.config().loss_param().class_weight().empty(),
            "class_weight applies to SoftmaxWithLoss, SigmoidCrossEntropyLoss and DiceLoss alone; "
            "remove it");
    loss(f);
  });
}

constexpr LayerTraits kLoss = {.bottoms = {2}, .loss = true};
const LayerType kSoftmaxWithLoss("SoftmaxWithLoss", softmax_with_loss,
                                 {.bottoms = {2, 3}, .tops = {1, 2}, .loss = true});
const LayerType kSigmoidLoss("SigmoidCrossEntropyLoss", without_smoothing(sigmoid_cross_entropy),
                             kLoss);
const LayerType kDice("DiceLoss", without_smoothing(dice), kLoss);
const LayerType kInfogain("InfogainLoss", without_weights_or_smoothing(infogain),
                          {.bottoms = {2, 3}, .tops = {1, 2}, .loss = true});
const LayerType kMultinomial("MultinomialLogisticLoss",
                             without_weights_or_smoothing(multinomial_logistic), kLoss);
const LayerType kHinge("HingeLoss", without_weights_or_smoothing(hinge), kLoss);
const LayerType kEuclidean("EuclideanLoss", without_weights_or_smoothing(euclidean), kLoss);
const LayerType kContrastive("ContrastiveLoss", without_weights_or_smoothing(contrastive),
                             {.bottoms = {3}, .loss = true});

}  // namespace
}  // namespace cortado::framework
