// A problem as one line: its operation's name, then name=value for each field that is not at its
// default.
#include <algorithm>

#include "plan/draft.hpp"
#include "plan/text.hpp"

namespace cortado {
namespace {

class Printer final : public Fields {
 public:
  std::vector<std::pair<std::string, std::string>> fields;

  void tensor(const std::string& name, Tensor& value, Access /*access*/) override {
    if (value) fields.emplace_back(name, to_string(value));
  }
  void formula(const std::string& name, Expression& value) override {
    for (const Tensor& input : value.tensors()) {
      if (std::ranges::find(inputs_, input) != inputs_.end()) continue;
      fields.emplace_back("in" + std::to_string(inputs_.size()), to_string(input));
      inputs_.push_back(input);
    }
    fields.emplace_back(name, print_formula(value, inputs_));
  }
  void text(const std::string& name, std::string& value) override {
    fields.emplace_back(name, value);
  }
  bool visits_settings() const override { return true; }

 private:
  std::vector<Tensor> inputs_;
};

auto printed_fields(Problem problem) {
  Printer printer;
  problem.operation().fields(problem, printer);
  return std::move(printer.fields);
}

}  // namespace

std::string Problem::to_string() const {
  const auto defaults = printed_fields(operation_->make_default());
  std::string line = name();
  for (const auto& field : printed_fields(*this)) {
    if (field.second.empty() || std::ranges::find(defaults, field) != defaults.end()) continue;
    line.append(" ").append(field.first).append("=").append(field.second);
  }
  return line;
}

Problem Problem::parse(const std::string& line) { return ProblemDraft(line).finish(); }

}  // namespace cortado
