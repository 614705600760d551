#include "ops/conv/formulas.hpp"

#include <algorithm>
#include <bit>

#include "cortado/require.hpp"
#include "formula/device_code.hpp"
#include "ops/conv/task.hpp"

namespace cortado {

double ConvFormulas::bytes() const {
  if (!has_epilogue()) return 0;
  Region all = also;
  all.outputs.push_back({{}, result});
  return Problem(all).bytes();
}

}  // namespace cortado

namespace cortado::conv {
namespace {

bool is_by_channel(const Tensor& tensor, const Tensor& image) {
  return tensor.count() == 1 ||
         (tensor.rank() == image.rank() && tensor.count() == image.sizes[1] &&
          tensor.sizes[1] == image.sizes[1]);
}

size_t place_in(std::vector<Tensor>& list, const Tensor& tensor) {
  const auto place = static_cast<size_t>(std::ranges::find(list, tensor) - list.begin());
  if (place == list.size()) list.push_back(tensor);
  return place;
}

}  // namespace

std::string device_type(DataType type) {
  return type == DataType::f32 ? "float" : "cortado::" + std::string(to_string(type));
}

FormulaCode::FormulaCode(const ConvTask& task) {
  const auto& [source, result, also] = task.formulas;
  if (!task.formulas.any()) return;
  const Tensor& target = task.target();
  if (task.formulas.has_prologue()) prologue = write("Prologue", task.source(), {source}, "");
  if (!images.empty()) obstacle = "a prologue reads one image";

  std::vector<Expression> formulas = {result};
  for (const auto& [y, formula] : also.outputs) {
    if (y.type != target.type) obstacle = "an epilogue's outputs have the result's type";
    outputs.push_back(y);
    formulas.push_back(formula);
  }
  for (const Reduce& reduce : also.reductions) {
    if (reduce.reduction != Reduction::sum || reduce.y.type != DataType::f32 ||
        reduce.y.count() != target.sizes[1] || !is_by_channel(reduce.y, target)) {
      obstacle = "an epilogue's reductions are f32 sums by channel";
    }
    ++sums;
    formulas.push_back(reduce.formula);
  }
  if (task.formulas.has_epilogue()) {
    epilogue = write("Epilogue", target, formulas,
                     fmt::format("  static constexpr int kOutputs = {}, kSums = {};\n"
                                 "  static constexpr bool kKeepsResult = {};\n",
                                 outputs.size(), sums, is_given(result)));
  }
  using Most = FormulaOperands;
  if (images.size() > Most::kMostImages || outputs.size() > Most::kMostOutputs ||
      vectors_.size() > Most::kMostVectors || sums > Most::kMostSums) {
    obstacle =
        fmt::format("formulas take up to {} images, {} vectors, {} more outputs and {} sums",
                    Most::kMostImages, Most::kMostVectors, Most::kMostOutputs, Most::kMostSums);
  }
}

FormulaCode::Cost FormulaCode::write(const char* name, const Tensor& like,
                                     const std::vector<Expression>& formulas,
                                     const std::string& constants) {
  const pointwise::LoopNest nest(like.sizes, formulas);
  const auto leaf = [&](size_t i) -> pointwise::Leaf {
    const pointwise::Instruction& instruction = nest.code[i];
    if (instruction.function == Function::given) return {"x[0]"};
    if (instruction.function == Function::constant) {
      return {fmt::format("__uint_as_float({:#x})", std::bit_cast<uint32_t>(instruction.constant)),
              true};
    }
    if (instruction.function != Function::tensor) {
      obstacle = "a convolution's formulas know no element's position";
      return {};
    }
    const Tensor& tensor = nest.cursors[instruction.cursor].tensor;
    if (is_by_channel(tensor, like) && is_floating(tensor.type)) {
      return {fmt::format("static_cast<const {}*>(p.vectors[{}])[channel * {}]",
                          device_type(tensor.type), place_in(vectors_, tensor),
                          tensor.count() == 1 ? 0 : tensor.strides[1]),
              true};
    }
    if (tensor.sizes != like.sizes || tensor.type != like.type)
      obstacle = "a convolution's formulas read images like its own, and values by channel";
    return {fmt::format("x[{}]", 1 + place_in(images, tensor))};
  };
  const pointwise::DeviceCode code = pointwise::write_code(nest, size_of(like.type) == 2, leaf);
  text_ += fmt::format(
      "#define CORTADO_{0}\nstruct {1} {{\n  static constexpr bool kPresent = true;\n"
      "  static constexpr int kImages = {2};\n{3}  struct Held {{{4} }};\n"
      "  static CORTADO_DEVICE Held prepare(const FormulaOperands& p, int channel) {{\n{5}  }}\n"
      "  static CORTADO_DEVICE void evaluate(const Held& held, const float* x, float* y) {{\n"
      "{6}  }}\n}};\n",
      constants.empty() ? "PROLOGUE" : "EPILOGUE", name, images.size(), constants, code.members,
      code.prepare, code.evaluate);
  return {code.instructions, code.held};
}

KernelText FormulaCode::kernel(const char* header, std::string name, size_t parameter_bytes,
                               const std::string& setup) const {
  std::string text = fmt::format(
      "#include \"cuda/formula_math.cuh\"\n"
      "#include \"ops/conv/formula_operands.hpp\"\n"
      "namespace cortado::conv {{\n{}}}\n{}#include \"{}\"\n"
      "static_assert(cortado::parameter_bytes(&{}) == {});\n",
      text_, setup, header, name, parameter_bytes);
  return {std::move(text), std::move(name)};
}

FormulaOperands FormulaCode::operands(const Arguments& arguments) const {
  FormulaOperands operands{};
  const auto address = [&](const Tensor& tensor) { return arguments.data(tensor); };
  std::ranges::transform(images, operands.images, address);
  std::ranges::transform(outputs, operands.outputs, address);
  std::ranges::transform(vectors_, operands.vectors, address);
  return operands;
}

}  // namespace cortado::conv
