#include "framework/config/formulas.hpp"

#include <algorithm>

#include "cortado/formula.hpp"
#include "framework/log.hpp"

namespace cortado::framework {

Expression parse_formula_of(const std::vector<Tensor>& bottoms, const std::string& text) {
  constexpr size_t kShown = 200;
  std::map<std::string, Expression> names;
  for (size_t i = 0; i < bottoms.size(); ++i) names[fmt::format("x{}", i)] = bottoms[i];
  if (!bottoms.empty()) names["x"] = bottoms[0];
  return within(fmt::format("the formula \"{}\"", text.substr(0, kShown)),
                [&] { return formula::parse(text, names); });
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
      if (field.name == "formula" && !bottoms.empty())
        within(field.origin, [&] { parse_formula_of(bottoms, field.value); });
    }
  }
}

}  // namespace cortado::framework
