#include "apps/cortado/engines.hpp"

#include <set>

#include "cortado/graph.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"
#include "plan/operation.hpp"

namespace cortado::app {

void require_engines(const std::string& list) {
  std::set<std::string> known = {"reference"};
  std::vector<const Operation*> operations = all_operations();
  operations.push_back(&Call::operation());
  for (const Operation* operation : operations) {
    for (const auto& engine : operation->engines) known.insert(engine.name);
  }
  for (const std::string& item : framework::split_commas(list)) {
    const std::string choice = item.substr(item.rfind('=') + 1),
                      name = choice.substr(0, choice.find(':'));
    framework::require(known.contains(name), "-engine {}: this build has no engine \"{}\". {}",
                       item, name, framework::suggest(name, {known.begin(), known.end()}));
  }
}

}  // namespace cortado::app
