#include "framework/fit/folder.hpp"

#include <algorithm>
#include <ranges>

#include "data/files.hpp"
#include "framework/fit/configs.hpp"
#include "framework/log.hpp"

namespace cortado::framework {
namespace {

namespace fs = std::filesystem;
using Configs = std::map<std::string, std::string>;

bool lies_in(const fs::path& path, const fs::path& folder) {
  const fs::path relative =
      fs::weakly_canonical(fs::absolute(path)).lexically_relative(fs::weakly_canonical(folder));
  return fs::is_directory(folder) && !relative.empty() && *relative.begin() != "..";
}

// The name of a file that shows the folder to be in other use, or "".
std::string other_use(const fs::path& folder, const Configs& configs) {
  bool ours = true;
  for (const auto& [name, text] : configs) {
    if (!data::path_exists(folder / name)) {
      ours = false;
    } else if (data::read_file(folder / name) != text) {
      return name;
    }
  }
  for (const char* name : {kBestWeights, kFitLast, kFitMetrics, kFitReport, kFitSnapshots}) {
    if (!ours && data::path_exists(folder / name)) return name;
  }
  return "";
}

fs::path first_free(const std::string& data, const std::vector<std::string>& sources,
                    const Configs& configs) {
  const fs::path source = fs::weakly_canonical(fs::absolute(data));
  fs::path place;
  for (const std::string& each : sources) {
    if (lies_in(".", each)) place = fs::weakly_canonical(each).parent_path();
  }
  if (lies_in(".", source)) place = source.parent_path();
  const std::string stem =
      (fs::is_directory(source) ? source.filename() : source.stem()).string() + "_run";
  for (int number = 1;; ++number) {
    fs::path folder = place / (number == 1 ? stem : stem + std::to_string(number));
    if (!fs::exists(folder) || (fs::is_directory(folder) && other_use(folder, configs).empty()))
      return folder;
  }
}

}  // namespace

RunFolder::RunFolder(const std::string& wanted, const std::string& data,
                     const std::vector<std::string>& sources, const Configs& configs)
    : path_(wanted.empty() ? first_free(data, sources, configs) : fs::path(wanted)) {
  for (const std::string& source : sources) {
    require(!lies_in(path_, source), "{} lies inside the data, {}; name another folder with -out",
            path(), source);
  }
  const std::string other = other_use(path_, configs);
  const std::string solver = *this / kFitSolver;
  require(other.empty(),
          "{} has a {} from other data or settings, which fit leaves alone. Name another folder "
          "with -out{}",
          path(), other,
          data::path_exists(solver)
              ? ", or go on with that run by `cortado train -resume -solver " + solver + "`"
              : "");
  std::error_code error;
  if (fs::create_directories(path_, error)) made_.push_back(path_);
  require(!error, "cannot make the folder {}: {}; name another with -out", path(), error.message());
  for (const char* name : {kFitSnapshots, kFitMetrics}) {
    if (!data::path_exists(path_ / name)) made_.push_back(path_ / name);
  }
  for (const auto& [name, text] : configs) {
    if (data::path_exists(path_ / name)) continue;
    data::write_file(path_ / name, text);
    made_.push_back(path_ / name);
  }
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  if (fs::is_directory(path_ / kFitSnapshots, ignored) &&
      !fs::is_empty(path_ / kFitSnapshots, ignored))
    return;
  for (const fs::path& path : std::views::reverse(made_)) fs::remove(path, ignored);
}

}  // namespace cortado::framework
