#include "plan/draft.hpp"

#include <sstream>

#include "cortado/require.hpp"
#include "plan/text.hpp"

namespace cortado {
namespace {

const Operation& operation_named(const std::string& name) {
  std::string names;
  for (const Operation* operation : all_operations()) {
    if (operation->name == name) return *operation;
    names += " " + operation->name;
  }
  fail("no operation is called '{}'; a line starts with one of{}", name, names);
}

}  // namespace

NamedSettings read_settings(std::istream& words) {
  NamedSettings settings;
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    require(equals != std::string::npos, "'{}' is not of the form name=value", word);
    require(settings.emplace(word.substr(0, equals), word.substr(equals + 1)).second,
            "'{}' is given twice; remove one", word.substr(0, equals));
  }
  return settings;
}

void FieldFiller::tensor(const std::string& name, Tensor& value, Access /*access*/) {
  known_ += " " + name;
  require(!settings_.contains(name), "{} must be a tensor, such as f32[8x3]", name);
  if (const auto entry = tensors_.extract(name)) value = entry.mapped();
}

void FieldFiller::formula(const std::string& name, Expression& value) {
  while (const auto entry = tensors_.extract("in" + std::to_string(inputs_.size()))) {
    inputs_.push_back(entry.mapped());
  }
  std::string formula;
  text(name, formula);
  if (!formula.empty()) value = parse_formula(formula, inputs_);
}

void FieldFiller::text(const std::string& name, std::string& value) {
  known_ += " " + name;
  require(!tensors_.contains(name), "{} is a setting, but was given a tensor", name);
  if (const auto entry = settings_.extract(name)) value = entry.mapped();
}

void FieldFiller::require_all_used(const char* kind) const {
  if (tensors_.empty() && settings_.empty()) return;
  fail("there is no {} '{}'; the {}s are{}", kind,
       tensors_.empty() ? settings_.begin()->first : tensors_.begin()->first, kind, known_);
}

ProblemDraft::ProblemDraft(const std::string& line) {
  std::istringstream words(line.substr(0, line.find('#')));
  std::string operation;
  words >> operation;
  operation_ = &operation_named(operation);
  for (const auto& [name, text] : read_settings(words)) set(name, text);
}

void ProblemDraft::set(const std::string& name, const Tensor& tensor) {
  tensors_[name] = tensor;
  settings_.erase(name);
}

void ProblemDraft::set(const std::string& name, const std::string& text) {
  if (text.find('[') != std::string::npos) return set(name, parse_tensor(text));
  settings_[name] = text;
  tensors_.erase(name);
}

Problem ProblemDraft::finish() const {
  Problem problem = operation_->make_default();
  within(operation_->name, [&] {
    FieldFiller filler(tensors_, settings_);
    operation_->fields(problem, filler);
    filler.require_all_used("field");
  });
  return problem;
}

}  // namespace cortado
