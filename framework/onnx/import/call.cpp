// An operator's inputs and attributes, the table of operators, and arithmetic on sizes.
#include <algorithm>
#include <cmath>

#include "framework/onnx/import/builder.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework::onnx {
namespace {

std::map<std::string, const OperatorType*>& operator_types() {
  static std::map<std::string, const OperatorType*> types;
  return types;
}

const Constant* numbers_of(const Call& call, const std::string& attribute, size_t input) {
  if (call.has(input)) return call.known(input).constant.get();
  const auto found = call.op.attributes.find(attribute);
  if (found == call.op.attributes.end()) return nullptr;
  require(found->second.values != nullptr, "its {} holds no numbers", attribute);
  return found->second.values.get();
}

}  // namespace

OperatorType::OperatorType(const std::string& name, const std::string& attributes,
                           Translate translate)
    : attributes(split_commas(attributes)), translate(std::move(translate)) {
  operator_types()[name] = this;
}

const OperatorType* OperatorType::find(const std::string& name) {
  return operator_types().contains(name) ? operator_types().at(name) : nullptr;
}

int Value::axis(int64_t given) const {
  require(given >= -rank() && given < rank(), "axis {} is out of range for {}", given,
          list_text(sizes));
  return static_cast<int>(given < 0 ? given + rank() : given);
}

std::optional<double> Value::number() const {
  return constant && constant->count() == 1 ? std::optional(constant->at(0)) : std::nullopt;
}

const Call* Value::made_by(const std::string& type) const {
  return maker != nullptr && !constant && maker->op.type == type ? maker : nullptr;
}

const Value& Call::operator[](size_t input) const {
  require(has(input), "it lacks input {}", input);
  return inputs[input];
}

const Value& Call::known(size_t input) const {
  require((*this)[input].constant != nullptr, "input {} must be a constant", input);
  return inputs[input];
}

const Value& Call::real(size_t input) const {
  require(!(*this)[input].whole, "input {} is integers, which it takes only as constants", input);
  return inputs[input];
}

std::optional<Dims> Call::list(const std::string& attribute, size_t input) const {
  const Constant* values = numbers_of(*this, attribute, input);
  if (values == nullptr) return std::nullopt;
  require(values->whole, "its {} must be integers", attribute);
  // Exporters write "to the end" as the largest integer. Within this, sums and products are safe.
  constexpr int64_t kLimit = INT32_MAX;
  Dims clamped = values->integers;
  for (int64_t& value : clamped) value = std::clamp(value, -kLimit, kLimit);
  return clamped;
}

std::optional<double> Call::scalar(const std::string& attribute, size_t input) const {
  const Constant* values = numbers_of(*this, attribute, input);
  if (values == nullptr) return std::nullopt;
  require(values->count() == 1, "its {} must be one number", attribute);
  return values->at(0);
}

int64_t Call::integer(const std::string& attribute, int64_t otherwise) const {
  const Dims values = list(attribute).value_or(Dims{otherwise});
  require(values.size() == 1, "its {} must be one number", attribute);
  return values[0];
}

float Call::number(const std::string& attribute, float otherwise) const {
  return static_cast<float>(scalar(attribute, SIZE_MAX).value_or(otherwise));
}

std::string Call::text(const std::string& attribute, const std::string& otherwise) const {
  return op.attributes.contains(attribute) ? op.attributes.at(attribute).text : otherwise;
}

std::string list_text(const Dims& values) {
  std::string text;
  for (const int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

std::string number_text(double value) {
  const auto rounded = static_cast<float>(value);
  if (!std::isfinite(rounded)) return std::isnan(value) ? "(0/0)" : value > 0 ? "(1/0)" : "(-1/0)";
  return rounded < 0 ? fmt::format("({})", rounded) : fmt::format("{}", rounded);
}

int64_t product_of(const Dims& sizes, int first, int end) {
  return product({sizes.begin() + first, sizes.begin() + end});
}

Dims broadcast_sizes(const Values& values) {
  Dims sizes;
  for (const Value& value : values) {
    if (value.sizes.size() > sizes.size())
      sizes.insert(sizes.begin(), value.sizes.size() - sizes.size(), 1);
    for (int axis = 0; axis < value.rank(); ++axis) {
      int64_t& size = sizes[sizes.size() - value.rank() + axis];
      require(size == 1 || value.sizes[axis] == 1 || size == value.sizes[axis],
              "{} does not broadcast with {}", list_text(value.sizes), list_text(sizes));
      if (size == 1) size = value.sizes[axis];
    }
  }
  return sizes;
}

int64_t position_in(const Dims& sizes, const Dims& place) {
  int64_t position = 0;
  const size_t lacking = place.size() - sizes.size();
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    position = position * sizes[axis] + (sizes[axis] == 1 ? 0 : place[lacking + axis]);
  return position;
}

void for_each_place(const Dims& sizes, const std::function<void(const Dims&)>& visit) {
  Dims place(sizes.size());
  for (int64_t left = product(sizes); left > 0; --left) {
    visit(place);
    for (size_t axis = sizes.size(); axis-- > 0;) {
      if (++place[axis] < sizes[axis]) break;
      place[axis] = 0;
    }
  }
}

}  // namespace cortado::framework::onnx
