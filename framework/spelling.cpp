#include "framework/spelling.hpp"

#include <algorithm>
#include <cctype>
#include <numeric>

namespace cortado::framework {
namespace {

// Edit distance, ignoring letter case.
size_t distance(const std::string& a, const std::string& b) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (lower(letter) != lower(b[j - 1]));
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string suggest(const std::string& word, const std::vector<std::string>& known,
                    const std::string& otherwise) {
  std::string result = otherwise;
  size_t best = std::clamp<size_t>(word.size() / 2, 1, 3) + 1;
  for (const std::string& name : known) {
    if (word.size() > name.size() + best || name.size() > word.size() + best) continue;
    if (const size_t apart = distance(word, name); apart < best) {
      best = apart;
      result = "Did you mean \"" + name + "\"?";
    }
  }
  return result;
}

std::string suggest(const std::string& word, const std::vector<std::string>& known) {
  return suggest(word, known, known.empty() ? "There are none" : "The choices are " + join(known));
}

std::string join(const std::vector<std::string>& names, size_t limit) {
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), limit); ++i) {
    text += (i > 0 ? ", " : "") + names[i];
  }
  if (names.size() > limit) text += " and " + std::to_string(names.size() - limit) + " more";
  return text;
}

}  // namespace cortado::framework
