// A net's parameters as PyTorch names and arranges them. docs/reference/files.md has the rules.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "framework/net.hpp"

namespace cortado::framework {

using StateDict = std::map<std::string, Array>;

// A layer's parameters, in its own order, as a file holds them.
struct StoredLayer {
  std::string name;
  // Files may leave out the parameters that a layer shares with an earlier one.
  std::vector<std::optional<Array>> blobs;
};

// `values` has the net's layers, each with its parameters as blobs.
StateDict to_state_dict(const Net& net, const proto::NetParameter& values);

// The layers that the tensors are for, by key, and then, with no blobs, the modules that no net
// has. The prefixes that wrappers add to names are passed over. Throws if a module and its layer
// differ in which tensors they have.
std::vector<StoredLayer> from_state_dict(const std::vector<Net*>& nets, const StateDict& tensors);

}  // namespace cortado::framework
