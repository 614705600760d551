// Names in messages: suggestions for misspelt ones, and lists.
#pragma once

#include <set>
#include <string>
#include <vector>

namespace cortado::framework {

// `Did you mean "x"?` if one of `known` is close to `word` or is our word for it, else `otherwise`.
std::string suggest(const std::string& word, const std::vector<std::string>& known,
                    const std::string& otherwise);
// The same, falling back on a list of what is known.
std::string suggest(const std::string& word, const std::vector<std::string>& known);

// The first of `wish`, `wish_2`, `wish_3`... that is not yet taken, and now is.
std::string take_name(const std::string& wish, std::set<std::string>& taken);

// Such as "a, b, c", cut off after `limit` names.
std::string join(const std::vector<std::string>& names, size_t limit = 60);
// Empty items are left out.
std::vector<std::string> split_commas(const std::string& list);

template <class Map>
std::vector<std::string> keys_of(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

}  // namespace cortado::framework
