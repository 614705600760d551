#include "framework/zoo/shipped.hpp"

#include <filesystem>
#include <map>
#include <string_view>

namespace cortado::framework {
namespace {

const std::string kBuiltIn = "<models>/";

// By path below models/.
const std::map<std::string_view, std::string_view>& configs() {
  static const std::map<std::string_view, std::string_view> all = {
#include "framework/zoo/configs.inc"
  };
  return all;
}

bool names_config(const std::string& name, const std::string& file) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(name, ignored);
  return configs().contains(name + "/" + file) && (!exists(status) || is_directory(status));
}

}  // namespace

std::vector<std::string> shipped_models() {
  std::vector<std::string> names;
  for (const auto& [path, text] : configs()) {
    if (path.ends_with("/net.prototxt")) names.emplace_back(path.substr(0, path.find('/')));
  }
  return names;
}

bool names_shipped_model(const std::string& name) { return names_config(name, "net.prototxt"); }

std::optional<std::string> shipped_text(const std::string& path) {
  for (const char* file : {"pretrained.prototxt", "net.prototxt"}) {
    if (names_config(path, file)) return "import: \"" + kBuiltIn + path + "/" + file + "\"";
  }
  if (!path.starts_with(kBuiltIn)) return std::nullopt;
  const auto found = configs().find(path.substr(kBuiltIn.size()));
  return found == configs().end() ? std::nullopt : std::optional<std::string>(found->second);
}

std::string solver_path(const std::string& name) {
  return names_config(name, "solver.prototxt") ? kBuiltIn + name + "/solver.prototxt" : name;
}

}  // namespace cortado::framework
