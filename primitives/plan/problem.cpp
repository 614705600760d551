// What holds for every problem, whatever its operation: its operands, checks and least work.
#include <algorithm>

#include "cortado/require.hpp"
#include "plan/in_place.hpp"
#include "plan/operation.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

// Calls a function on each present operand. A formula's tensors are visited once each.
class EachOperand final : public Fields {
 public:
  using Visit = std::function<Tensor(const std::string&, const Tensor&, Access)>;
  explicit EachOperand(Visit visit) : visit_(std::move(visit)) {}

  void tensor(const std::string& name, Tensor& value, Access access) override {
    if (value) value = visit_(name, value, access);
  }
  void formula(const std::string& /*name*/, Expression& value) override {
    bool changed = false;
    for (const Tensor& input : value.tensors()) {
      if (place_of(input) == inputs_.size()) {
        replacements_.push_back(visit_("in" + std::to_string(inputs_.size()), input, Access::read));
        inputs_.push_back(input);
      }
      changed = changed || replacements_[place_of(input)] != input;
    }
    if (changed) {
      value = value.substitute([&](const Tensor& input) { return replacements_[place_of(input)]; });
    }
  }

 private:
  size_t place_of(const Tensor& input) const {
    return std::ranges::find(inputs_, input) - inputs_.begin();
  }

  Visit visit_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> replacements_;
};

void require_well_formed(const Operand& operand) {
  const auto& [name, tensor, access] = operand;
  require(tensor.rank() <= kMaxRank, "{} has {} axes; the most is {}", name, tensor.rank(),
          kMaxRank);
  require(tensor.sizes.size() == tensor.strides.size(), "{} has {} sizes but {} strides", name,
          tensor.sizes.size(), tensor.strides.size());
  require(tensor.buffer != 0, "{} names no buffer; make it with one of Tensor's factories", name);
  require(tensor.offset >= 0 && std::ranges::all_of(tensor.strides, [](auto s) { return s >= 0; }),
          "{} has a negative stride or offset, which is not supported", name);
  require(tensor.alignment() >= static_cast<int>(size_of(tensor.type)),
          "{} is aligned to {} bytes, which is less than one element", name, tensor.alignment());
  tensor.extent();
  if (access != Access::read && overlaps_itself(tensor)) {
    fail("{} is {}, whose elements overlap; give an output strides that keep them apart", name,
         to_string(tensor));
  }
}

}  // namespace

std::string Problem::name() const { return operation_->name; }

std::vector<Operand> Problem::operands() const {
  std::vector<Operand> operands;
  EachOperand each([&](const std::string& name, const Tensor& tensor, Access access) {
    operands.push_back({name, tensor, access});
    return tensor;
  });
  Problem copy = *this;
  operation_->fields(copy, each);
  return operands;
}

Problem map_operands(Problem problem,
                     const std::function<Tensor(const Tensor&, Access)>& replacement) {
  EachOperand each([&](const std::string& /*name*/, const Tensor& tensor, Access access) {
    return replacement(tensor, access);
  });
  problem.operation().fields(problem, each);
  return problem;
}

void Problem::validate() const {
  within(name(), [this] {
    const std::vector<Operand> all = operands();
    for (const Operand& operand : all) require_well_formed(operand);
    operation_->validate(*this);
    require_outputs_apart(*this, all);
  });
}

double Problem::flops() const { return operation_->flops ? operation_->flops(*this) : 0; }

double Problem::bytes() const {
  if (operation_->bytes) return operation_->bytes(*this);
  double total = 0;
  for (const auto& [name, tensor, access] : operands()) {
    const auto elements = static_cast<double>(std::min(tensor.count(), tensor.extent()));
    total +=
        elements * static_cast<double>(size_of(tensor.type)) * (access == Access::update ? 2 : 1);
  }
  return total;
}

double matrix_flop_rate(const Device& device, DataType type, Math math) {
  if (!device.is_cuda()) return device.fp32_flops;
  if (type != DataType::f32) return device.tensor_flops;
  return math == Math::tf32 && device.architecture >= 80 ? device.tensor_flops / 2
                                                         : device.fp32_flops;
}

std::vector<double>& Values::operator[](const Tensor& tensor) {
  for (auto& [known, values] : entries_) {
    if (known == tensor) return values;
  }
  return entries_.emplace_back(tensor, std::vector<double>(tensor ? tensor.count() : 0)).second;
}

void run_reference(const Problem& problem, Values& values) {
  require(static_cast<bool>(problem.operation().reference), "{} has no reference", problem.name());
  problem.operation().reference(problem, values);
}

}  // namespace cortado
