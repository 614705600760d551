// The three convolution operations: their fields, checks and engines.
#include "ops/conv/engines.hpp"
#include "ops/conv/reference.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

template <class P>
void common_fields(P& problem, Fields& fields) {
  fields.setting("stride", problem.geometry.stride);
  fields.setting("dilation", problem.geometry.dilation);
  fields.setting("pad", problem.geometry.pad);
  fields.setting("pad_after", problem.geometry.pad_after);
  fields.setting("groups", problem.geometry.groups);
  fields.setting("flip", problem.geometry.flip);
  fields.setting("unshared", problem.geometry.unshared);
  fields.setting("math", problem.math);
  fields.setting("alpha", problem.alpha);
  fields.setting("beta", problem.beta);
}

void fprop_fields(ConvForward& problem, Fields& fields) {
  fields.input("x", problem.x);
  fields.input("w", problem.w);
  fields.output("y", problem.y, problem.beta);
  fields.input("bias", problem.bias);
  fields.input("addend", problem.addend);
  fields.in_place("y", "addend");
  common_fields(problem, fields);
  fields.setting("activation", problem.activation);
}

void dgrad_fields(ConvBackwardData& problem, Fields& fields) {
  fields.input("dy", problem.dy);
  fields.input("w", problem.w);
  fields.output("dx", problem.dx, problem.beta);
  fields.input("bias", problem.bias);
  fields.input("addend", problem.addend);
  fields.in_place("dx", "addend");
  common_fields(problem, fields);
}

void wgrad_fields(ConvBackwardFilter& problem, Fields& fields) {
  fields.input("x", problem.x);
  fields.input("dy", problem.dy);
  fields.output("dw", problem.dw, problem.beta);
  common_fields(problem, fields);
}

struct Named {
  const char* name;
  const Tensor& tensor;
};

// Checks x, w and y against each other, whichever of them the pass writes.
void validate_sizes(Named x, Named w, Named y, const ConvGeometry& geometry) {
  require_floating(x.name, x.tensor);
  require_floating(w.name, w.tensor);
  const Dims output = conv_output_sizes(x.tensor.sizes, w.tensor.sizes, geometry);
  require_tensor(y.name, y.tensor, x.tensor.type, output);
  if (geometry.unshared) {
    const Dims positions(w.tensor.sizes.begin() + x.tensor.rank(), w.tensor.sizes.end());
    const Dims pixels(output.begin() + 2, output.end());
    require(positions == pixels, "{} has filters for {} positions, but {} has {}", w.name,
            to_string(positions), y.name, to_string(pixels));
  }
}

void require_apart(Named output, Named input) {
  require(!may_overlap(output.tensor, input.tensor),
          "{} overlaps {}; a convolution cannot run in place", output.name, input.name);
}

// Each element of the addend is read just before the output's is written, so the two may be one.
void validate_extras(Named output, const Tensor& bias, const Tensor& addend) {
  require_optional("bias", bias, DataType::f32, {output.tensor.sizes[1]});
  require_optional("addend", addend, output.tensor.type, output.tensor.sizes);
  require(!addend || !may_overlap(output.tensor, addend) ||
              (addend.offset == output.tensor.offset && addend.strides == output.tensor.strides),
          "addend overlaps {} in part; it must be the same view or lie apart", output.name);
  if (bias) require_apart(output, {"bias", bias});
}

void validate_fprop(const ConvForward& p) {
  validate_sizes({"x", p.x}, {"w", p.w}, {"y", p.y}, p.geometry);
  require_tensor("w", p.w, p.x.type, p.w.sizes);
  validate_extras({"y", p.y}, p.bias, p.addend);
  require_apart({"y", p.y}, {"x", p.x});
  require_apart({"y", p.y}, {"w", p.w});
}

void validate_dgrad(const ConvBackwardData& p) {
  validate_sizes({"dx", p.dx}, {"w", p.w}, {"dy", p.dy}, p.geometry);
  require_tensor("w", p.w, p.dx.type, p.w.sizes);
  validate_extras({"dx", p.dx}, p.bias, p.addend);
  require_apart({"dx", p.dx}, {"dy", p.dy});
  require_apart({"dx", p.dx}, {"w", p.w});
}

void validate_wgrad(const ConvBackwardFilter& p) {
  validate_sizes({"x", p.x}, {"dw", p.dw}, {"dy", p.dy}, p.geometry);
  require(p.dw.type == p.x.type || p.dw.type == DataType::f32,
          "dw is {}; it must be f32 or have the type of x, {}", to_string(p.dw.type),
          to_string(p.x.type));
  require_apart({"dw", p.dw}, {"x", p.x});
  require_apart({"dw", p.dw}, {"dy", p.dy});
}

template <class P>
Operation define_pass(const char* name, void (*fields)(P&, Fields&), void (*validate)(const P&)) {
  return define<P>({
      .name = name,
      .fields = fields,
      .validate = validate,
      .flops = [](const P& p) { return conv_shape(p).flops(); },
      .bytes = [](const P& p) { return ConvTask(p).bytes(); },
      .flop_rate = [](const P& p, const Device& device) { return ConvTask(p).flop_rate(device); },
      .reference = [](const P& p, Values& values) { conv_reference(ConvTask(p), values); },
      .engines = conv::engines<P>(),
  });
}

}  // namespace

const Operation& ConvForward::operation() {
  static const Operation op = define_pass("conv_fprop", fprop_fields, validate_fprop);
  return op;
}

const Operation& ConvBackwardData::operation() {
  static const Operation op = define_pass("conv_dgrad", dgrad_fields, validate_dgrad);
  return op;
}

const Operation& ConvBackwardFilter::operation() {
  static const Operation op = define_pass("conv_wgrad", wgrad_fields, validate_wgrad);
  return op;
}

}  // namespace cortado
