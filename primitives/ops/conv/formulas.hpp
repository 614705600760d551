// Formulas inside a convolution: a prologue on its source, and an epilogue on its result.
//
// Every engine meets them through one interface, the two structs of formulas.cuh. They work on one
// element and move nothing: the engine fetches, stores and sums in whatever way suits its tiles.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cortado/pointwise.hpp"
#include "formula/given.hpp"
#include "ops/conv/formula_operands.hpp"
#include "plan/engine.hpp"

namespace cortado {

struct ConvFormulas {
  // What the filter meets in place of an element of the source, which is given(). It is rounded to
  // the source's type, and the padding stays zero.
  Expression prologue = given();
  // What is stored in place of an element of the result, which is given() as it would be stored.
  Expression result = given();
  // Further outputs of the result's sizes, and sums by channel. Their formulas see the same
  // given().
  Region also;

  bool has_prologue() const { return !is_given(prologue); }
  bool has_epilogue() const {
    return !is_given(result) || !also.outputs.empty() || !also.reductions.empty();
  }
  bool any() const { return has_prologue() || has_epilogue(); }
  // What the epilogue reads and writes besides the result.
  double bytes() const;
};

struct ConvTask;

namespace conv {

// The name of a floating type in CUDA text.
std::string device_type(DataType type);

// "name<a, b>", of texts, numbers, truth values and floating types.
template <class... Arguments>
std::string instance(std::string name, const Arguments&... arguments) {
  const auto spell = []<class A>(const A& argument) -> std::string {
    if constexpr (std::is_same_v<A, DataType>) {
      return device_type(argument);
    } else if constexpr (std::is_arithmetic_v<A>) {
      return std::to_string(argument);
    } else {
      return argument;
    }
  };
  const char* separator = "<";
  ((name += std::exchange(separator, ", ") + spell(arguments)), ...);
  return name + ">";
}

// A task's formulas as CUDA text.
class FormulaCode {
 public:
  struct Cost {
    double instructions = 0;  // for each element
    int held = 0;             // registers for each channel
  };

  explicit FormulaCode(const ConvTask& task);

  // The kernel of this name in this header, with the formulas in it. `setup` is put between
  // them. It fails to compile unless the kernel's parameters take as many bytes as on the host.
  KernelText kernel(const char* header, std::string name, size_t parameter_bytes,
                    const std::string& setup = "") const;
  FormulaOperands operands(const Arguments& arguments) const;

  std::string obstacle;  // why no engine can run them, or ""
  // What the epilogue reads and writes besides the result, of that one's type and sizes.
  std::vector<Tensor> images;
  std::vector<Tensor> outputs;
  int sums = 0;
  Cost prologue;
  Cost epilogue;

 private:
  Cost write(const char* name, const Tensor& like, const std::vector<Expression>& formulas,
             const std::string& constants);

  std::vector<Tensor> vectors_;  // one value for each channel, or one for all
  std::string text_;
};

}  // namespace conv
}  // namespace cortado
