// From the names and text that C callers give to problems, options and bindings. All throw Error.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>

#include "cortado.h"
#include "cortado/graph.hpp"

namespace cortado::capi {

using NamedTensors = std::map<std::string, Tensor, std::less<>>;

// A problem whose fields are still being given.
class Draft {
 public:
  explicit Draft(const std::string& line);

  void set(const std::string& name, const Tensor& tensor);
  void set(const std::string& name, const std::string& text);

  const NamedTensors& tensors() const { return tensors_; }
  // Throws if the operation lacks one of the fields. The result is not yet validated.
  Problem finish() const;

 private:
  std::string operation_;
  NamedTensors tensors_;
  std::map<std::string, std::string> settings_;
};

// `text` may be null.
PlanOptions parse_plan_options(const char* text);
GraphOptions parse_graph_options(const char* text);

// Requires one binding for each tensor, with enough bytes.
Bindings bind_all(const NamedTensors& tensors, std::span<const cortado_binding> given);

}  // namespace cortado::capi
