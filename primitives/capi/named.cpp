#include "capi/named.hpp"

#include <charconv>
#include <set>
#include <sstream>

#include "cortado/require.hpp"
#include "plan/operation.hpp"
#include "plan/text.hpp"

namespace cortado::capi {
namespace {

using Settings = std::map<std::string, std::string>;

Settings read_settings(std::istream& words) {
  Settings settings;
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    require(equals != std::string::npos, "'{}' is not of the form name=value", word);
    require(settings.emplace(word.substr(0, equals), word.substr(equals + 1)).second,
            "'{}' is given twice; remove one", word.substr(0, equals));
  }
  return settings;
}

// Gives each field that it visits the value of that name, if there is one.
class Filler final : public Fields {
 public:
  Filler(NamedTensors tensors, Settings settings)
      : tensors_(std::move(tensors)), settings_(std::move(settings)) {}

  void tensor(const std::string& name, Tensor& value, Access /*access*/) override {
    known_ += " " + name;
    require(!settings_.contains(name), "{} must be a tensor, such as f32[8x3]", name);
    if (const auto entry = tensors_.extract(name)) value = entry.mapped();
  }
  void formula(const std::string& name, Expression& value) override {
    while (const auto entry = tensors_.extract("in" + std::to_string(inputs_.size()))) {
      inputs_.push_back(entry.mapped());
    }
    std::string formula;
    text(name, formula);
    if (!formula.empty()) value = parse_formula(formula, inputs_);
  }
  void text(const std::string& name, std::string& value) override {
    known_ += " " + name;
    require(!tensors_.contains(name), "{} is a setting, but was given a tensor", name);
    if (const auto entry = settings_.extract(name)) value = entry.mapped();
  }
  bool visits_settings() const override { return true; }

  void bytes(const std::string& name, size_t& value) {
    std::string digits = std::to_string(value);
    text(name, digits);
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), end, value);
    require(error == std::errc() && stop == end, "{}: '{}' is not a number of bytes", name, digits);
  }

  void require_all_used(const char* kind) const {
    if (tensors_.empty() && settings_.empty()) return;
    fail("there is no {} '{}'; the {}s are{}", kind,
         tensors_.empty() ? settings_.begin()->first : tensors_.begin()->first, kind, known_);
  }

 private:
  NamedTensors tensors_;
  Settings settings_;
  std::vector<Tensor> inputs_;
  std::string known_;
};

GraphOptions parse_options(const char* text, bool for_graph) {
  std::istringstream words(text == nullptr ? "" : text);
  Filler given({}, read_settings(words));
  GraphOptions options;
  given.bytes("workspace_limit", options.plan.workspace_limit);
  given.setting("deterministic", options.plan.deterministic);
  given.setting("tune", options.plan.tune);
  given.text("engine", options.plan.engine);
  if (for_graph) {
    given.setting("fuse", options.fuse);
    given.setting("reuse_memory", options.reuse_memory);
    given.setting("overlap", options.overlap);
    given.setting("recompute", options.recompute);
    given.bytes("arena_limit", options.arena_limit);
  }
  given.require_all_used("option");
  return options;
}

}  // namespace

Draft::Draft(const std::string& line) {
  std::istringstream words(line.substr(0, line.find('#')));
  words >> operation_;
  Problem::parse(operation_);  // throws, listing the operations, if this is not one
  for (const auto& [name, text] : read_settings(words)) set(name, text);
}

void Draft::set(const std::string& name, const Tensor& tensor) {
  tensors_[name] = tensor;
  settings_.erase(name);
}

void Draft::set(const std::string& name, const std::string& text) {
  if (text.find('[') != std::string::npos) return set(name, parse_tensor(text));
  settings_[name] = text;
  tensors_.erase(name);
}

Problem Draft::finish() const {
  Problem problem = Problem::parse(operation_);
  try {
    Filler filler(tensors_, settings_);
    problem.operation().fields(problem, filler);
    filler.require_all_used("field");
  } catch (const Error& error) {
    fail("{}: {}", operation_, error.what());
  }
  return problem;
}

PlanOptions parse_plan_options(const char* text) { return parse_options(text, false).plan; }
GraphOptions parse_graph_options(const char* text) { return parse_options(text, true); }

Bindings bind_all(const NamedTensors& tensors, std::span<const cortado_binding> given) {
  Bindings bindings;
  std::set<std::string_view> bound;
  for (const auto& [name, data, bytes] : given) {
    require(name != nullptr, "binding {} has a null name", bound.size());
    const auto found = tensors.find(name);
    if (found == tensors.end()) {
      std::string names;
      for (const auto& entry : tensors) names += " " + entry.first;
      fail("no tensor is called '{}'; bind{}", name, names);
    }
    const Tensor& tensor = found->second;
    require(bound.insert(name).second, "{} is bound twice; remove one", name);
    require(data != nullptr || tensor.count() == 0, "{} is bound to a null pointer", name);
    if (bytes < tensor.bytes()) {
      fail("{} is {}, which takes {} bytes, but is bound to {}", name, to_string(tensor),
           tensor.bytes(), bytes);
    }
    if (bindings.contains(tensor) && tensor.count() == 0) continue;
    const void* implied = bindings.contains(tensor) ? bindings[tensor] : nullptr;
    require(implied == nullptr || implied == data,
            "{} shares its buffer with an earlier binding, which puts it at {}, not {}", name,
            implied, data);
    bindings.bind(tensor, data);
  }
  for (const auto& entry : tensors) {
    require(bound.contains(entry.first), "{} has no address; bind it", entry.first);
  }
  return bindings;
}

}  // namespace cortado::capi
