#include "data/outputs.hpp"

#include <sys/stat.h>

#include <filesystem>
#include <optional>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include "cortado/require.hpp"
#include "data/images/own_pictures.hpp"

namespace cortado::data {
namespace {

namespace fs = std::filesystem;

using Identity = std::pair<dev_t, ino_t>;

// Terminals and pipes have none: writing to one takes nothing from its reader.
std::optional<Identity> identity_of(const std::string& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0 || !(S_ISREG(status.st_mode) || S_ISDIR(status.st_mode))) {
    return std::nullopt;
  }
  return Identity(status.st_dev, status.st_ino);
}

struct Output {
  std::string name;
  fs::path resolved;
  std::optional<Identity> itself;
  std::set<std::optional<Identity>> folders_above;
};

std::vector<Output> outputs;

}  // namespace

void declare_output(const std::string& path) {
  std::error_code ignored;
  if (path.empty() || fs::is_other(path, ignored)) return;
  // It may belong to a set that this command does not read.
  require(!is_foreign_image(path),
          "the output {} would overwrite an image that Cortado did not draw; name another output",
          path);
  Output output{path, fs::weakly_canonical(fs::absolute(path), ignored), identity_of(path), {}};
  if (output.resolved.empty()) return;  // it cannot be reached, as its writer will say
  for (const Output& other : outputs) {
    require(other.resolved != output.resolved, "two outputs would go to {}; name one anew", path);
  }
  for (fs::path inner = output.resolved; inner.has_relative_path(); inner = inner.parent_path()) {
    output.folders_above.insert(identity_of(inner.parent_path()));
  }
  outputs.push_back(std::move(output));
}

void require_not_output(const std::string& input) {
  const std::optional<Identity> identity = outputs.empty() ? std::nullopt : identity_of(input);
  if (!identity) return;
  for (const Output& output : outputs) {
    require(output.itself != identity,
            "the output {} would overwrite the input {}; name another output", output.name, input);
    require(!output.folders_above.contains(identity),
            "the output {} lies inside the input {}; name one outside it", output.name, input);
  }
}

}  // namespace cortado::data
