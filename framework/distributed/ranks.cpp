#include "framework/ranks.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "data/random.hpp"

namespace cortado::framework {
namespace {

// The first rank whose text is not that of rank 0, or the number of ranks.
size_t first_unlike(const std::vector<std::string>& texts) {
  const auto differs = [&](const std::string& text) { return text != texts[0]; };
  return std::find_if(texts.begin(), texts.end(), differs) - texts.begin();
}

}  // namespace

std::vector<double> Ranks::mean(std::vector<double> values) {
  values = sum(std::move(values));
  for (double& value : values) value /= count_;
  return values;
}

void Ranks::together(const std::function<void()>& action) {
  if (count_ == 1) return action();
  std::string failure;
  try {
    action();
  } catch (const Error& error) {
    failure = error.what();
  }
  const std::vector<std::string> failures = gather(failure);
  const bool alike = first_unlike(failures) == failures.size();
  for (int i = 0; i < count_; ++i) {
    if (failures[i].empty()) continue;
    throw SharedError(alike ? failures[i] : fmt::format("rank {}: {}", i, failures[i]));
  }
}

void Ranks::require_same(const std::string& text, const std::string& remedy) {
  const size_t odd = first_unlike(gather(std::to_string(data::mix(0, text))));
  if (odd == static_cast<size_t>(count_)) return;
  const std::vector<std::string> texts = gather(text);
  std::istringstream first(texts[0]), other(texts[odd]);
  std::string expected, found;
  while (expected == found && (first || other)) {
    expected = found = "";
    std::getline(first >> std::ws, expected);
    std::getline(other >> std::ws, found);
  }
  throw SharedError(
      fmt::format("rank {} has `{}` where rank 0 has `{}`; {}", odd, found, expected, remedy));
}

}  // namespace cortado::framework
