#include "ops/conv/fused.hpp"

#include <algorithm>

#include "ops/conv/engines.hpp"
#include "ops/norm/mask.hpp"
#include "ops/pointwise/region.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/numeric.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

template <class P>
void conv_fields(P& p, Fields& fields) {
  visit_part(p.conv, fields);
  fields.formula("prologue", p.formulas.prologue);
  fields.formula("result", p.formulas.result);
  region_fields(p.formulas.also, fields);
  if constexpr (requires { p.second; }) {
    fields.input("source2", p.second.source);
    fields.input("w2", p.second.w);
    fields.setting("stride2", p.second.stride);
  }
}

// The convolutions that the problem stands for, in order. A second product is the other's addend.
template <class P>
std::vector<Problem> convolutions(const P& p) {
  if (!p.second.source && !p.second.w) return {p.conv};
  auto last = p.conv;
  last.addend = Tensor::like(ConvTask(p.conv).result());
  decltype(last) first{
      p.second.source, p.second.w, last.addend, {.stride = p.second.stride}, last.math};
  first.addend = p.conv.addend;
  return {first, last};
}

std::vector<Problem> convolutions(const FusedConvBackwardFilter& p) { return {p.conv}; }
std::vector<Problem> convolutions(const NormalizingConvBackwardFilter& p) {
  return {p.gradient().conv};
}

// The epilogue, when `raw` holds what it is given.
Region epilogue_on(const ConvFormulas& formulas, const Tensor& raw, const Tensor& result) {
  Region region = formulas.also;
  region.outputs.insert(region.outputs.begin(), {result, formulas.result});
  for_each_formula(region, [&](Expression& formula) { formula = applied(formula, raw); });
  return region;
}

template <class P>
void validate_formulas(const P& p) {
  const ConvTask task(p.conv);
  if (p.formulas.has_prologue()) {
    const Tensor& x = task.source();
    Problem(assign(Tensor::like(x), applied(p.formulas.prologue, x))).validate();
  }
  if (!p.formulas.has_epilogue()) return;
  require(task.pass != ConvPass::wgrad, "a weight gradient has no epilogue");
  Problem(epilogue_on(p.formulas, Tensor::like(task.result()), task.result())).validate();
  // Tiles are fetched and stored at times of the engine's choosing.
  const std::vector<Operand> operands = Problem(p).operands();
  for (const Operand& output : operands) {
    for (const Operand& other : operands) {
      require(output.access == Access::read || &other == &output ||
                  !may_overlap(output.tensor, other.tensor),
              "{} overlaps {}; an epilogue cannot run in place", output.name, other.name);
    }
  }
}

// The sums and the mask are of the result as it is stored. Its unrounded values are put back after.
template <class F>
void with_rounded(const Tensor& result, Values& values, F f) {
  const std::vector<double> exact = values[result];
  for (double& value : values[result]) value = round_to(result.type, value);
  f();
  values[result] = exact;
}

// Runs the convolutions between their prologue and their epilogue.
template <class P>
void convolve(const P& p, Values& values) {
  const ConvTask task(p.conv);
  const Tensor& x = task.source();
  const std::vector<double> source = values[x];
  if (p.formulas.has_prologue()) {
    run_reference(assign(x, applied(p.formulas.prologue, x)), values);
    for (double& value : values[x]) value = round_to(x.type, value);
  }
  for (const Problem& conv : convolutions(p)) run_reference(conv, values);
  values[x] = source;
  if (!p.formulas.has_epilogue()) return;
  const Tensor raw = Tensor::like(task.result());
  values[raw] = values[task.result()];
  for (double& value : values[raw]) value = round_to(raw.type, value);
  const std::vector<double> exact = values[task.result()];
  region_reference(epilogue_on(p.formulas, raw, task.result()), values);
  if (is_given(p.formulas.result)) values[task.result()] = exact;
}

template <class P>
void validate_convolutions(const P& p) {
  Problem(p.conv).validate();
  validate_formulas(p);
  if (!p.second.source && !p.second.w) return;
  const Problem second = convolutions(p)[0];
  second.validate();
  require(can_share_sums(ConvTask(p.conv), *ConvTask::of(second)),
          "the second convolution must be plain 1x1, and the first too unless both are data "
          "gradients with one stride");
}

int64_t channel_of(const Tensor& image, size_t element) {
  const int64_t pixels = image.count() / (image.sizes[0] * image.sizes[1]);
  return static_cast<int64_t>(element) / pixels % image.sizes[1];
}

std::vector<double> channel_sums(const Tensor& image, const std::vector<double>& values) {
  std::vector<double> sums(image.sizes[1]);
  for (size_t i = 0; i < values.size(); ++i) sums[channel_of(image, i)] += values[i];
  return sums;
}

// Calls f(element, the byte of the mask that holds its bit, the bit).
template <class F>
void for_each_bit(const Tensor& image, F f) {
  const int64_t channels = image.sizes[1];
  const int64_t pixels = image.count() / (image.sizes[0] * channels);
  for (int64_t i = 0; i < image.count(); ++i) {
    const int64_t plane = i / pixels;
    f(i, plane / 8 * pixels + i % pixels, 1 << plane % 8);
  }
}

void forward_fields(FusedConvForward& p, Fields& fields) {
  conv_fields(p, fields);
  fields.output("mean", p.mean);
  fields.output("variance", p.variance);
  fields.output("mask", p.mask);
  fields.input("addend_scale", p.addend_scale);
}

void validate_forward(const FusedConvForward& p) {
  validate_convolutions(p);
  if (p.mean || p.variance) Problem(Moments{p.conv.y, p.mean, p.variance}).validate();
  require_mask(p.mask, "y", p.conv.y);
  require_optional("addend_scale", p.addend_scale, DataType::f32, {p.conv.y.sizes[1]});
  require(p.conv.addend || !p.addend_scale, "there is an addend_scale but no addend");
}

void forward_reference(const FusedConvForward& p, Values& values) {
  const Tensor& y = p.conv.y;
  FusedConvForward scaled = p;
  if (p.addend_scale) {
    scaled.conv.addend = Tensor::like(y);
    std::vector<double>& addend = values[scaled.conv.addend] = values[p.conv.addend];
    for (size_t i = 0; i < addend.size(); ++i)
      addend[i] *= values[p.addend_scale][channel_of(y, i)];
  }
  convolve(scaled, values);
  with_rounded(y, values, [&] {
    if (p.mean) run_reference(Moments{y, p.mean, p.variance}, values);
    if (!p.mask) return;
    const std::vector<double>& stored = values[y];
    std::vector<double>& mask = values[p.mask];
    mask.assign(mask.size(), 0);
    for_each_bit(y, [&](int64_t i, int64_t byte, int bit) {
      if (passes_gradient(p.conv.activation, static_cast<float>(stored[i]))) mask[byte] += bit;
    });
  });
}

BatchNormSums norm_sums(const FusedConvBackwardData& p) {
  return {p.x, p.conv.dx, p.mean, p.variance, p.dscale, p.dshift, p.epsilon};
}

void backward_fields(FusedConvBackwardData& p, Fields& fields) {
  conv_fields(p, fields);
  fields.input("mask", p.mask);
  fields.input("x", p.x);
  fields.input("mean", p.mean);
  fields.input("variance", p.variance);
  fields.output("dscale", p.dscale);
  fields.output("dshift", p.dshift);
  fields.setting("epsilon", p.epsilon);
}

void validate_backward(const FusedConvBackwardData& p) {
  validate_convolutions(p);
  require_mask(p.mask, "dx", p.conv.dx);
  require_optional("dshift", p.dshift, DataType::f32, {p.conv.dx.sizes[1]});
  if (p.x || p.mean || p.variance || p.dscale) Problem(norm_sums(p)).validate();
}

void backward_reference(const FusedConvBackwardData& p, Values& values) {
  const Tensor& dx = p.conv.dx;
  convolve(p, values);
  std::vector<double>& g = values[dx];
  if (p.mask) {
    const std::vector<double>& mask = values[p.mask];
    for_each_bit(dx, [&](int64_t i, int64_t byte, int bit) {
      if ((static_cast<int>(mask[byte]) & bit) == 0) g[i] = 0;
    });
  }
  with_rounded(dx, values, [&] {
    if (p.x) return run_reference(norm_sums(p), values);
    if (p.dshift) values[p.dshift] = channel_sums(dx, g);
  });
}

void filter_fields(FusedConvBackwardFilter& p, Fields& fields) {
  conv_fields(p, fields);
  fields.output("dshift", p.dshift);
}

void validate_filter(const FusedConvBackwardFilter& p) {
  Problem(p.conv).validate();
  validate_formulas(p);
  require_optional("dshift", p.dshift, DataType::f32, {p.conv.dy.sizes[1]});
}

void filter_reference(const FusedConvBackwardFilter& p, Values& values) {
  convolve(p, values);
  if (!p.dshift) return;
  values[p.dshift] = channel_sums(p.conv.dy, values[p.conv.dy]);
  for (double& sum : values[p.dshift]) sum *= p.conv.alpha;
}

void normalizing_fields(NormalizingConvBackwardFilter& p, Fields& fields) {
  visit_part(p.norm, fields);
  fields.input("dy", p.dy);
  fields.output("dw", p.dw);
  fields.output("dshift", p.dshift);
  fields.setting("alpha", p.alpha);
  fields.setting("math", p.math);
}

void validate_normalizing(const NormalizingConvBackwardFilter& p) {
  Problem(p.norm).validate();
  Problem(p.gradient()).validate();
  require(!p.norm.addend, "it takes no addend");
  require(ConvTask(p.gradient().conv).shape.taps() == 1, "the filter must be 1x1");
}

void normalizing_reference(const NormalizingConvBackwardFilter& p, Values& values) {
  run_reference(p.norm, values);
  with_rounded(p.norm.y, values, [&] { run_reference(p.gradient(), values); });
}

// 1x1 and unscaled, with no padding or groups.
bool mixes_channels_only(const ConvTask& task) {
  const ConvShape& shape = task.shape;
  for (int axis = 0; axis < kConvAxes; ++axis) {
    if (shape.pad[axis] != 0 || shape.pad_after[axis] != 0) return false;
  }
  return shape.taps() == 1 && shape.groups == 1 && !shape.unshared && task.alpha == 1;
}

template <class P>
Operation define_fused(const char* name, void (*fields)(P&, Fields&), void (*validate)(const P&),
                       void (*reference)(const P&, Values&)) {
  return define<P>({
      .name = name,
      .fields = fields,
      .validate = validate,
      .flops =
          [](const P& p) {
            double flops = 0;
            for (const Problem& conv : convolutions(p)) flops += conv.flops();
            return flops;
          },
      .bytes = [](const P& p) { return FusedTask(p).bytes(); },
      .flop_rate =
          [](const P& p, const Device& device) {
            return ConvTask::of(convolutions(p).back())->flop_rate(device);
          },
      .reference = reference,
      .engines = conv::engines<P>(),
  });
}

}  // namespace

bool is_matrix_product(const ConvTask& task) {
  return mixes_channels_only(task) && std::ranges::max(task.shape.stride) == 1;
}

bool can_share_sums(const ConvTask& first, const ConvTask& second) {
  if (first.pass == ConvPass::fprop) return is_matrix_product(first) && is_matrix_product(second);
  const bool alike = std::ranges::equal(first.shape.stride, second.shape.stride) &&
                     first.shape.groups == 1 && first.alpha == 1;
  return mixes_channels_only(second) && (alike || is_matrix_product(first));
}

const Operation& FusedConvForward::operation() {
  static const Operation op =
      define_fused("conv_fprop_fused", forward_fields, validate_forward, forward_reference);
  return op;
}

const Operation& FusedConvBackwardData::operation() {
  static const Operation op =
      define_fused("conv_dgrad_fused", backward_fields, validate_backward, backward_reference);
  return op;
}

const Operation& FusedConvBackwardFilter::operation() {
  static const Operation op =
      define_fused("conv_wgrad_fused", filter_fields, validate_filter, filter_reference);
  return op;
}

const Operation& NormalizingConvBackwardFilter::operation() {
  static const Operation op = define_fused("conv_wgrad_normalizing", normalizing_fields,
                                           validate_normalizing, normalizing_reference);
  return op;
}

}  // namespace cortado
