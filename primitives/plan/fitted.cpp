#include "plan/fitted.hpp"

#include <cstdlib>
#include <map>
#include <sstream>
#include <string>

#include "cortado/require.hpp"

namespace cortado {

double fitted(std::string_view name, double value) {
  static const auto kTried = [] {
    std::map<std::string, double, std::less<>> tried;
    const char* text = std::getenv("CORTADO_FITTED");
    std::istringstream pairs(text != nullptr ? text : "");
    for (std::string key; std::getline(pairs >> std::ws, key, '=');) {
      require(static_cast<bool>(pairs >> tried[key]),
              "CORTADO_FITTED gives {} no number; write NAME=NUMBER, with spaces between pairs",
              key);
    }
    return tried;
  }();
  const auto found = kTried.find(name);
  return found != kTried.end() ? found->second : value;
}

}  // namespace cortado
