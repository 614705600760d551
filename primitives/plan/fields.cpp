// Each kind of setting as text. The text is parsed only if the visitor changed it.
#include <algorithm>

#include "cortado/require.hpp"
#include "plan/operation.hpp"
#include "plan/text.hpp"

namespace cortado {
namespace {

template <class Value, class Print, class Parse>
void visit(Fields& fields, const std::string& name, Value& value, Print print, Parse parse) {
  if (!fields.visits_settings()) return;
  const std::string before = print(value);
  std::string text = before;
  fields.text(name, text);
  if (text != before) value = within(name, [&] { return parse(text); });
}

std::string print_float(float value) { return fmt::format("{}", value); }

}  // namespace

void Fields::setting(const std::string& name, bool& value) { setting(name, value, {"0", "1"}); }

void Fields::setting(const std::string& name, int64_t& value) {
  visit(*this, name, value, [](int64_t v) { return std::to_string(v); }, parse_integer);
}

void Fields::setting(const std::string& name, std::optional<int64_t>& value) {
  visit(
      *this, name, value, [](const auto& v) { return v ? std::to_string(*v) : ""; }, parse_integer);
}

void Fields::setting(const std::string& name, float& value) {
  visit(*this, name, value, print_float, parse_float);
}

void Fields::setting(const std::string& name, Dims& value) {
  visit(
      *this, name, value, [](const Dims& v) { return join(v, ','); },
      [](const std::string& text) { return parse_dims(text, ','); });
}

void Fields::setting(const std::string& name, std::vector<float>& value) {
  const auto print = [](const std::vector<float>& values) {
    std::string text;
    for (const float v : values) text += (text.empty() ? "" : ",") + print_float(v);
    return text;
  };
  visit(*this, name, value, print, [](const std::string& text) {
    std::vector<float> values;
    for (const std::string& piece : split(text, ',')) values.push_back(parse_float(piece));
    return values;
  });
}

void Fields::setting(const std::string& name, Math& value) {
  setting(name, value, {"exact", "tf32"});
}

void Fields::setting(const std::string& name, Activation& value) {
  setting(name, value, {"none", "relu", "relu6"});
}

int Fields::choose(const std::string& name, int value, std::initializer_list<const char*> names) {
  require(value >= 0 && value < std::ssize(names), "{} has the unknown value {}", name, value);
  const auto print = [&](int v) { return std::string(names.begin()[v]); };
  visit(*this, name, value, print, [&](const std::string& text) {
    const auto* found = std::ranges::find(names, text);
    std::string choices;
    for (const char* choice : names) choices += std::string(choices.empty() ? "" : ", ") + choice;
    require(found != names.end(), "'{}' is not one of {}", text, choices);
    return static_cast<int>(found - names.begin());
  });
  return value;
}

}  // namespace cortado
