// Builds a problem from its fields' names, for lines, the C API and Python. All throw Error.
#pragma once

#include <istream>
#include <map>
#include <string>

#include "plan/operation.hpp"

namespace cortado {

using NamedTensors = std::map<std::string, Tensor, std::less<>>;
using NamedSettings = std::map<std::string, std::string>;

// Reads words of the form name=value.
NamedSettings read_settings(std::istream& words);

// Gives each field that it visits the value of that name, if there is one.
class FieldFiller final : public Fields {
 public:
  FieldFiller(NamedTensors tensors, NamedSettings settings)
      : tensors_(std::move(tensors)), settings_(std::move(settings)) {}

  void tensor(const std::string& name, Tensor& value, Access access) override;
  void formula(const std::string& name, Expression& value) override;
  void text(const std::string& name, std::string& value) override;
  bool visits_settings() const override { return true; }

  // `kind` is what the message calls a name: "field", say.
  void require_all_used(const char* kind) const;

 private:
  NamedTensors tensors_;
  NamedSettings settings_;
  std::vector<Tensor> inputs_;
  std::string known_;
};

// A problem whose fields are still being given.
class ProblemDraft {
 public:
  // An operation's name, and any of its fields.
  explicit ProblemDraft(const std::string& line);

  void set(const std::string& name, const Tensor& tensor);
  void set(const std::string& name, const std::string& text);

  const NamedTensors& tensors() const { return tensors_; }
  // Throws if the operation lacks one of the fields. The result is not yet validated.
  Problem finish() const;

 private:
  const Operation* operation_ = nullptr;
  NamedTensors tensors_;
  NamedSettings settings_;
};

}  // namespace cortado
