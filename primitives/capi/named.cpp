#include "capi/named.hpp"

#include <charconv>
#include <set>
#include <sstream>

#include "cortado/require.hpp"

namespace cortado::capi {
namespace {

void read_bytes(Fields& given, const std::string& name, size_t& value) {
  std::string digits = std::to_string(value);
  given.text(name, digits);
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  require(error == std::errc() && stop == end, "{}: '{}' is not a number of bytes", name, digits);
}

GraphOptions parse_options(const char* text, bool for_graph) {
  std::istringstream words(text == nullptr ? "" : text);
  FieldFiller given({}, read_settings(words));
  GraphOptions options;
  read_bytes(given, "workspace_limit", options.plan.workspace_limit);
  given.setting("deterministic", options.plan.deterministic);
  given.setting("tune", options.plan.tune);
  given.text("engine", options.plan.engine);
  if (for_graph) {
    given.setting("fuse", options.fuse);
    given.setting("reuse_memory", options.reuse_memory);
    given.setting("overlap", options.overlap);
    given.setting("recompute", options.recompute);
    read_bytes(given, "arena_limit", options.arena_limit);
  }
  given.require_all_used("option");
  return options;
}

}  // namespace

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
