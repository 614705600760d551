// The configs of models/ are built into the library, so that a name finds them wherever it is
// installed. Their paths start with "<models>/". A file on disk comes before a name; a folder does
// not.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace cortado::framework {

// The folders of models/ that hold a net.
std::vector<std::string> shipped_models();
bool names_shipped_model(const std::string& name);

// The text of a built-in config. For a model's name, text that imports its net: pretrained.prototxt
// if it has one, else net.prototxt. Nothing for any other path.
std::optional<std::string> shipped_text(const std::string& path);
// The built-in path of the solver that `name` stands for, or else `name`.
std::string solver_path(const std::string& name);

}  // namespace cortado::framework
