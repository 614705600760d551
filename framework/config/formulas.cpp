#include "framework/config/formulas.hpp"

#include <algorithm>

#include "cortado/formula.hpp"
#include "framework/log.hpp"

namespace cortado::framework {

namespace {

std::map<std::string, Expression> names_of(const std::vector<Tensor>& bottoms) {
  std::map<std::string, Expression> names;
  for (size_t i = 0; i < bottoms.size(); ++i) names[fmt::format("x{}", i)] = bottoms[i];
  if (!bottoms.empty()) names["x"] = bottoms[0];
  return names;
}

std::string formula_named(const std::string& text) {
  constexpr size_t kShown = 200;
  return fmt::format("the formula \"{}\"", text.substr(0, kShown));
}

// "file:line:column" of a character of the string, unless escapes or variables have moved it.
std::string place_in(const Entry& string, size_t at) {
  std::string_view rest = string.value;
  for (const Entry::Piece& piece : string.pieces) {
    if (!rest.starts_with(piece.text.substr(0, at))) break;
    if (at < piece.text.size() || rest.size() == piece.text.size())
      return fmt::format("{}:{}", piece.origin, piece.column + at);
    at -= piece.text.size();
    rest.remove_prefix(piece.text.size());
  }
  return string.origin;
}

void check_formula(const std::vector<Tensor>& bottoms, const Entry& field) try {
  formula::parse(field.value, names_of(bottoms));
} catch (const formula::Mistake& mistake) {
  fail("{}: {}: {}", place_in(field, mistake.at()), formula_named(field.value), mistake.what());
}

}  // namespace

Expression parse_formula_of(const std::vector<Tensor>& bottoms, const std::string& text) {
  return within(formula_named(text), [&] { return formula::parse(text, names_of(bottoms)); });
}

void check_formulas(const std::vector<Entry>& entries) {
  const std::vector<Tensor> bottoms(std::ranges::count(entries, "bottom", &Entry::name),
                                    Tensor::packed(DataType::f32, {}));
  for (const Entry& entry : entries) {
    if (entry.name != "formula_param") {
      check_formulas(entry.children);
      continue;
    }
    for (const Entry& field : entry.children) {
      if (field.name == "formula" && !bottoms.empty()) check_formula(bottoms, field);
    }
  }
}

}  // namespace cortado::framework
