// How an operation is defined: its name, fields, checks, reference and list of engines.
//
//   const Operation& Matmul::operation() {
//     static const Operation op = define<Matmul>({
//         .name = "matmul", .fields = fields, .validate = validate, .flops = flops,
//         .reference = reference,
//         .engines = {{"cpu", DeviceKind::cpu, eigen_matmul}, ...}});
//     return op;
//   }
//
// An operation that can be parsed from a line is also listed in operation_list.cpp.
#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "cortado/expression.hpp"
#include "plan/engine.hpp"
#include "plan/reference.hpp"

namespace cortado {

// Visits every field of a problem. Printing, parsing, listing operands and renaming them are all
// Fields, so an operation describes itself once. A setting that has its default is not printed.
class Fields {
 public:
  virtual ~Fields() = default;

  virtual void tensor(const std::string& name, Tensor& value, Access access) = 0;
  // Its tensors count as inputs, named in0, in1, ... across all formulas of the problem.
  virtual void formula(const std::string& name, Expression& value) = 0;
  // A setting as text with no spaces. Only a parser changes it.
  virtual void text(const std::string& /*name*/, std::string& /*value*/) {}
  // The output may be written over the input, where both are one view.
  virtual void in_place(std::string_view /*output*/, std::string_view /*input*/) {}
  static constexpr std::string_view kAny = "*";  // for both names at once
  // False where text() is ignored, which spares converting the settings.
  virtual bool visits_settings() const { return false; }

  void input(const std::string& name, Tensor& value) { tensor(name, value, Access::read); }
  // An output that is blended with its old value is also read.
  void output(const std::string& name, Tensor& value, float beta = 0) {
    tensor(name, value, beta == 0 ? Access::write : Access::update);
  }
  void update(const std::string& name, Tensor& value) { tensor(name, value, Access::update); }

  void setting(const std::string& name, bool& value);
  void setting(const std::string& name, int64_t& value);
  void setting(const std::string& name, std::optional<int64_t>& value);
  void setting(const std::string& name, float& value);
  void setting(const std::string& name, Dims& value);
  void setting(const std::string& name, std::vector<float>& value);
  void setting(const std::string& name, Math& value);
  void setting(const std::string& name, Activation& value);
  // An enum whose values count from 0 and have these names.
  template <class Enum>
  void setting(const std::string& name, Enum& value, std::initializer_list<const char*> names) {
    value = static_cast<Enum>(choose(name, static_cast<int>(value), names));
  }

 private:
  int choose(const std::string& name, int value, std::initializer_list<const char*> names);
};

template <class P>
struct Engine {
  std::string name;
  DeviceKind device = DeviceKind::cpu;
  std::function<Offer(const P&, const Device&)> offer;
  bool by_name_only = false;   // a baseline, never chosen unless asked for
  bool serves_matmul = false;  // a convolution engine that is also good at plain matrix products
};

template <class P>
Engine<P> serving_matmul(Engine<P> engine) {
  engine.serves_matmul = true;
  return engine;
}

template <class P>
struct Definition {
  std::string name;
  std::function<void(P&, Fields&)> fields;
  // Throws through require(). Each tensor is already known to be well formed, and no output
  // overlaps itself; the operation's name is put before the message.
  std::function<void(const P&)> validate;
  std::function<double(const P&)> flops;  // optional: 0
  std::function<double(const P&)> bytes;  // optional: each operand once, an updated one twice
  // Optional: whether tensor cores may do the arithmetic, and so which rate sets the floor.
  std::function<double(const P&, const Device&)> flop_rate;
  std::function<void(const P&, Values&)> reference;
  // Problems with no input or output elements reach the engines only if an output has some.
  std::vector<Engine<P>> engines;
};

// A Definition with the problem's type erased.
struct Operation : Definition<Problem> {
  std::function<Problem()> make_default;
};

template <class P>
Operation define(Definition<P> typed) {
  // Turns a function of P into a function of Problem, and keeps an empty one empty.
  const auto erase = []<class Result, class Self, class... Rest>(
                         const std::function<Result(Self&, Rest...)>& function) {
    using Erased = std::conditional_t<std::is_const_v<Self>, const Problem, Problem>;
    std::function<Result(Erased&, Rest...)> erased;
    if (function) {
      erased = [function](Erased& problem, Rest... rest) {
        return function(*problem.template as<P>(), rest...);
      };
    }
    return erased;
  };
  Operation op;
  op.name = typed.name;
  op.fields = erase(typed.fields);
  op.validate = erase(typed.validate);
  op.flops = erase(typed.flops);
  op.bytes = erase(typed.bytes);
  op.flop_rate = erase(typed.flop_rate);
  op.reference = erase(typed.reference);
  for (const Engine<P>& engine : typed.engines) {
    op.engines.push_back({engine.name, engine.device, erase(engine.offer), engine.by_name_only,
                          engine.serves_matmul});
  }
  op.make_default = [] { return Problem(P{}); };
  return op;
}

// For a fused problem that holds another as a member: visits that one's fields.
template <class P>
void visit_part(P& part, Fields& fields) {
  Problem problem = part;
  problem.operation().fields(problem, fields);
  part = *problem.as<P>();
}

// The rate at which a device multiplies matrices of this type.
double matrix_flop_rate(const Device& device, DataType type, Math math);

// Every operation that Problem::parse knows.
const std::vector<const Operation*>& all_operations();

// A copy of the problem with each present operand replaced by what `replacement` returns for it.
Problem map_operands(Problem problem,
                     const std::function<Tensor(const Tensor&, Access)>& replacement);

}  // namespace cortado
