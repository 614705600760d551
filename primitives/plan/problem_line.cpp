// A problem as one line: its operation's name, then name=value for each field that is not at its
// default.
#include <algorithm>
#include <map>
#include <sstream>

#include "cortado/require.hpp"
#include "plan/operation.hpp"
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

class Parser final : public Fields {
 public:
  explicit Parser(std::map<std::string, std::string> given) : unused_(std::move(given)) {
    while (const auto text = take("in" + std::to_string(inputs_.size()))) {
      inputs_.push_back(parse_tensor(*text));
    }
    known_.clear();
  }

  void tensor(const std::string& name, Tensor& value, Access /*access*/) override {
    if (const auto text = take(name)) value = parse_tensor(*text);
  }
  void formula(const std::string& name, Expression& value) override {
    if (const auto text = take(name)) value = parse_formula(*text, inputs_);
  }
  void text(const std::string& name, std::string& value) override {
    value = take(name).value_or(value);
  }
  bool visits_settings() const override { return true; }

  void require_all_used(const std::string& operation) const {
    if (unused_.empty()) return;
    fail("{} has no field '{}'; its fields are{}", operation, unused_.begin()->first, known_);
  }

 private:
  std::optional<std::string> take(const std::string& name) {
    known_ += " " + name;
    const auto entry = unused_.extract(name);
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }

  std::map<std::string, std::string> unused_;
  std::vector<Tensor> inputs_;
  std::string known_;
};

auto printed_fields(Problem problem) {
  Printer printer;
  problem.operation().fields(problem, printer);
  return std::move(printer.fields);
}

const Operation& operation_named(const std::string& name) {
  std::string names;
  for (const Operation* operation : all_operations()) {
    if (operation->name == name) return *operation;
    names += " " + operation->name;
  }
  fail("no operation is called '{}'; a line starts with one of{}", name, names);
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

Problem Problem::parse(const std::string& line) {
  std::istringstream words(line.substr(0, line.find('#')));
  std::string name;
  words >> name;
  const Operation& operation = operation_named(name);
  std::map<std::string, std::string> given;
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    require(equals != std::string::npos, "'{}' is not of the form name=value", word);
    require(given.emplace(word.substr(0, equals), word.substr(equals + 1)).second,
            "'{}' is given twice; remove one", word.substr(0, equals));
  }
  Parser parser(std::move(given));
  Problem problem = operation.make_default();
  operation.fields(problem, parser);
  parser.require_all_used(name);
  return problem;
}

}  // namespace cortado
