#include "framework/onnx/export/writer.hpp"

#include <algorithm>
#include <numeric>

#include "framework/config/formulas.hpp"
#include "framework/quoting.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework::onnx {
namespace {

using onnx_schema::AttributeProto;
using onnx_schema::TensorProto;

template <class T>
TensorProto tensor_of(int type, const Dims& sizes, const std::vector<T>& values) {
  TensorProto tensor;
  tensor.set_data_type(type);
  tensor.mutable_dims()->Add(sizes.begin(), sizes.end());
  tensor.set_raw_data(values.data(), values.size() * sizeof(T));
  return tensor;
}

class FormulaWriter {
 public:
  FormulaWriter(GraphWriter& g, const Names& operands) : g_(g), operands_(operands) {
    for (size_t i = 0; i < operands.size(); ++i)
      tensors_.push_back(Tensor::packed(DataType::f32, {2}));
  }

  // An operand that the formula does not read still broadcasts.
  std::string write(const std::string& text) {
    const Expression formula = parse_formula_of(tensors_, text);
    std::string result = value(formula);
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (std::ranges::count(formula.tensors(), tensors_[i]) == 0)
        result = g_.node("Expand", {result, g_.node("Shape", {operands_[i]})});
    }
    return result;
  }

 private:
  static const char* comparison(const Expression& e) {
    return e.function() == Function::less         ? "Less"
           : e.function() == Function::less_equal ? "LessOrEqual"
           : e.function() == Function::equal      ? "Equal"
                                                  : nullptr;
  }

  std::string condition(const Expression& e) {
    if (comparison(e) == nullptr)
      return g_.node("Cast", {value(e)}, {{"to", int64_t{TensorProto::BOOL}}});
    return g_.node(comparison(e), {value(e.arguments()[0]), value(e.arguments()[1])});
  }

  std::string value(const Expression& e) {
    for (const auto& [known, name] : written_) {
      if (known.same_as(e)) return name;
    }
    std::string name = new_value(e);
    written_.emplace_back(e, name);
    return name;
  }

  std::string new_value(const Expression& e) {
    using enum Function;
    static const std::map<Function, std::string> kOperators = {
        {negate, "Neg"}, {abs, "Abs"},      {exp, "Exp"},         {log, "Log"},    {sqrt, "Sqrt"},
        {tanh, "Tanh"},  {erf, "Erf"},      {sigmoid, "Sigmoid"}, {cos, "Cos"},    {floor, "Floor"},
        {add, "Add"},    {subtract, "Sub"}, {multiply, "Mul"},    {divide, "Div"}, {min, "Min"},
        {max, "Max"},    {pow, "Pow"}};
    const Function f = e.function();
    const std::vector<Expression>& a = e.arguments();
    if (f == constant) return g_.number(e.constant());
    if (f == tensor) return operands_[std::ranges::find(tensors_, e.tensor()) - tensors_.begin()];
    if (f == expm1) return value(formula::exp(a[0]) - 1);
    if (f == log1p) return value(formula::log(a[0] + 1));
    if (f == rsqrt) return g_.node("Reciprocal", {value(formula::sqrt(a[0]))});
    if (f == select) return g_.node("Where", {condition(a[0]), value(a[1]), value(a[2])});
    if (comparison(e) != nullptr) return g_.to_float(condition(e));
    Names inputs;
    for (const Expression& argument : a) inputs.push_back(value(argument));
    return g_.node(kOperators.at(f), inputs);
  }

  GraphWriter& g_;
  const Names& operands_;
  std::vector<Tensor> tensors_;
  std::vector<std::pair<Expression, std::string>> written_;
};

}  // namespace

std::string GraphWriter::unique(const std::string& wish) {
  return take_name(wish.empty() ? "unnamed" : printable(wish), names_);
}

std::string GraphWriter::node(const std::string& type, const Names& inputs,
                              const Attributes& attributes) {
  onnx_schema::NodeProto& node = *graph.add_node();
  node.set_op_type(type);
  node.set_name(unique(layer + "/" + type));
  node.add_output(node.name());
  node.mutable_input()->Add(inputs.begin(), inputs.end());
  for (const auto& [name, value] : attributes) {
    AttributeProto& attribute = *node.add_attribute();
    attribute.set_name(name);
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      attribute.set_type(AttributeProto::INT);
      attribute.set_i(*integer);
    } else if (const auto* real = std::get_if<float>(&value)) {
      attribute.set_type(AttributeProto::FLOAT);
      attribute.set_f(*real);
    } else if (const auto* text = std::get_if<std::string>(&value)) {
      attribute.set_type(AttributeProto::STRING);
      attribute.set_s(*text);
    } else if (const auto* list = std::get_if<Dims>(&value)) {
      attribute.set_type(AttributeProto::INTS);
      attribute.mutable_ints()->Add(list->begin(), list->end());
    }
  }
  return node.name();
}

std::string GraphWriter::weights(const std::string& role, const Array& values) {
  TensorProto& tensor = *graph.add_initializer() =
      tensor_of(TensorProto::FLOAT, values.sizes, values.values);
  tensor.set_name(unique(layer + "." + role));
  return tensor.name();
}

std::string GraphWriter::constant_node(TensorProto tensor) {
  std::string name = node("Constant", {});
  AttributeProto& attribute = *graph.mutable_node()->rbegin()->add_attribute();
  attribute.set_name("value");
  attribute.set_type(AttributeProto::TENSOR);
  *attribute.mutable_t() = std::move(tensor);
  return name;
}

std::string GraphWriter::constant(const Array& values) {
  return constant_node(tensor_of(TensorProto::FLOAT, values.sizes, values.values));
}

std::string GraphWriter::integers(const Dims& values) {
  return constant_node(tensor_of(TensorProto::INT64, {std::ssize(values)}, values));
}

std::string GraphWriter::reshape(const std::string& x, const Dims& dims) {
  return node("Reshape", {x, integers(dims)});
}

std::string GraphWriter::transpose(const std::string& x, const Dims& order) {
  return std::ranges::is_sorted(order) ? x : node("Transpose", {x}, {{"perm", order}});
}

std::string GraphWriter::next_output() {
  onnx_schema::NodeProto& last = *graph.mutable_node()->rbegin();
  last.add_output(unique(last.name()));
  return *last.output().rbegin();
}

std::string GraphWriter::to_float(const std::string& x) {
  return node("Cast", {x}, {{"to", int64_t{TensorProto::FLOAT}}});
}

std::string GraphWriter::to_integers(const std::string& x) {
  return node("Cast", {x}, {{"to", int64_t{TensorProto::INT64}}});
}

std::string GraphWriter::slice(const std::string& x, int64_t axis, int64_t first, int64_t end,
                               int64_t step) {
  return node("Slice", {x, integers({first}), integers({end}), integers({axis}), integers({step})});
}

std::string GraphWriter::mean(const std::string& x, const Dims& axes, bool keep) {
  return axes.empty() ? x : node("ReduceMean", {x}, {{"axes", axes}, {"keepdims", int64_t{keep}}});
}

std::string GraphWriter::formula(const std::string& text, const Names& operands) {
  return FormulaWriter(*this, operands).write(text);
}

int64_t ExportedLayer::fixed_size(int axis) const {
  if (in[0].sizes[axis] != in[0].other[axis]) throw NeedsFixedBatch();
  return in[0].sizes[axis];
}

std::string ExportedLayer::shaped(GraphWriter& g, const std::string& value) const {
  Dims dims = out[0].sizes;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] != out[0].other[axis]) dims[axis] = -1;
  }
  if (std::ranges::count(dims, -1) > 1) throw NeedsFixedBatch();
  return g.reshape(value, dims);
}

Dims axes_from(int first, int end) {
  Dims axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace cortado::framework::onnx
