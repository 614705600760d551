#pragma once

#include <string>

namespace cortado::framework {

// Whose work some nodes of a graph are: a layer's, or the step's own, such as "update".
struct Author {
  std::string name;
  bool backward = false;

  // As the graph and the reports know it.
  std::string label() const { return backward ? name + " backward" : name; }
};

}  // namespace cortado::framework
