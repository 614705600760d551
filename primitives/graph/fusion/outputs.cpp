// Convolutions, matrix products and batch norm can scale, shift, add to and activate their result
// before they store it. These rules move such work out of the Pointwise that follows them.
#include "cortado/matmul.hpp"
#include "cortado/norm.hpp"
#include "graph/fusion/fusion.hpp"
#include "ops/conv/fused.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

// A copy of a node's problem, with pointers to its last stages in the order that they apply, and
// the assignment that alone reads its result. A stage that the operation lacks is null.
struct Stages {
  Stages(const Program& program, Node& node) : problem(node.problem), producer(&node) {
    if (auto* conv = problem.as<ConvForward>()) {
      set(conv->y, conv->bias, conv->addend, &conv->activation);
    } else if (auto* gradient = problem.as<ConvBackwardData>()) {
      set(gradient->dx, gradient->bias, gradient->addend, nullptr);
    } else if (auto* matmul = problem.as<Matmul>()) {
      set(matmul->c, matmul->bias, matmul->addend, &matmul->activation);
      channel_axis = matmul->c.rank() - 1;
    } else if (auto* norm = problem.as<BatchNormForward>(); norm != nullptr && !norm->mask) {
      set(norm->y, norm->shift, norm->addend, &norm->activation);
      scale = &norm->scale;
    }
    if (result == nullptr || (activation != nullptr && *activation != Activation::none)) return;
    consumer = program.only_reader(*result);
    next = single_assignment(consumer);
    if (next != nullptr && !same_type_and_sizes(next->y, *result)) next = nullptr;
  }
  Stages(const Stages&) = delete;
  Stages& operator=(const Stages&) = delete;
  ~Stages() = default;

  void set(Tensor& to_result, Tensor& to_bias, Tensor& to_addend, Activation* to_activation) {
    result = &to_result;
    bias = &to_bias;
    addend = &to_addend;
    activation = to_activation;
  }

  // If `formula` is `function` of the result and another tensor, in either order, that tensor.
  Tensor partner(const Expression& formula, Function function) const {
    if (formula.function() != function) return {};
    const Tensor& a = leaf(formula.arguments()[0]);
    const Tensor& b = leaf(formula.arguments()[1]);
    return a == b ? Tensor{} : a == *result ? b : b == *result ? a : Tensor{};
  }

  bool finish(Program& program, const std::string& what) const {
    *result = next->y;
    // A formula may overwrite what it reads. These operations may not.
    for (const Operand& operand : problem.operands()) {
      if (operand.access == Access::read && may_overlap(operand.tensor, *result)) return false;
    }
    return program.replace({producer, consumer}, {problem}, what);
  }

  Problem problem;
  Node* producer;
  Node* consumer = nullptr;
  const Assignment* next = nullptr;
  int channel_axis = 1;
  Tensor* result = nullptr;
  Tensor* scale = nullptr;
  Tensor* bias = nullptr;
  Tensor* addend = nullptr;
  Activation* activation = nullptr;
};

// Fused is FusedConvForward or FusedConvBackwardData.
template <class Fused>
bool absorb_second(Program& program, Node& node) {
  using Conv = decltype(Fused::conv);
  Fused fused = node.as<Fused>() != nullptr ? *node.as<Fused>() : Fused{};
  if (node.as<Conv>() != nullptr) fused.conv = *node.as<Conv>();
  const Tensor addend = fused.conv.addend;
  if (!addend || fused.second.source || program.only_reader(addend) != &node) return false;
  Node* producer = program.writer(addend);
  if (producer->as<Conv>() == nullptr) return false;
  const ConvTask first(*producer->as<Conv>());
  const ConvTask last(fused.conv);
  if (!can_share_sums(last, first) || first.math != last.math ||
      first.activation != Activation::none || may_overlap(first.source(), last.result())) {
    return false;
  }
  fused.second = {first.source(), first.w, producer->as<Conv>()->geometry.stride};
  fused.conv.addend = first.addend;
  std::vector<Problem> problems;
  if (first.bias && last.bias) {
    fused.conv.bias = Tensor::like(last.bias);
    problems.emplace_back(assign(fused.conv.bias, first.bias + last.bias));
  } else if (first.bias) {
    fused.conv.bias = first.bias;
  }
  problems.emplace_back(fused);
  return program.replace({&node, producer}, problems, "the convolution that it adds");
}

}  // namespace

bool absorb_scale(Program& program, Node& node) {
  const Stages s(program, node);
  if (s.next == nullptr || s.scale == nullptr || *s.scale || *s.bias || *s.addend) return false;
  Expression product = s.next->formula;
  if (product.function() == Function::add) {
    *s.bias = per_channel(leaf(product.arguments()[1]), *s.result);
    if (!*s.bias) return false;
    product = s.next->formula.arguments()[0];
  }
  *s.scale = per_channel(s.partner(product, Function::multiply), *s.result);
  return *s.scale && s.finish(program, "the scale");
}

bool absorb_bias(Program& program, Node& node) {
  const Stages s(program, node);
  if (s.next == nullptr || *s.bias) return false;
  *s.bias = per_channel(s.partner(s.next->formula, Function::add), *s.result, s.channel_axis);
  return *s.bias && s.finish(program, "the bias");
}

bool absorb_addend(Program& program, Node& node) {
  const Stages s(program, node);
  if (s.next == nullptr || *s.addend) return false;
  *s.addend = s.partner(s.next->formula, Function::add);
  if (!same_type_and_sizes(*s.addend, *s.result)) return false;
  // Of two like producers the later takes the sum, which leaves their order as it is.
  const Node* other = program.writer(*s.addend);
  if (other != nullptr && other->position > node.position &&
      other->problem.name() == node.problem.name()) {
    const Stages later(program, *program.writer(*s.addend));
    if (later.next != nullptr && !*later.addend) return false;
  }
  return s.finish(program, "the addition");
}

bool absorb_activation(Program& program, Node& node) {
  const Stages s(program, node);
  if (s.next == nullptr || s.activation == nullptr) return false;
  for (const Activation activation : {Activation::relu, Activation::relu6}) {
    *s.activation = activation;
    if (s.next->formula.same_as(formula::activate(activation, *s.result))) {
      return s.finish(program, "the activation");
    }
  }
  return false;
}

// The sum of a convolution and a 1x1 one is one longer product.
bool absorb_second_product(Program& program, Node& node) {
  return absorb_second<FusedConvForward>(program, node) ||
         absorb_second<FusedConvBackwardData>(program, node);
}

}  // namespace cortado
