// Which classes are taken for which.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace cortado::framework {

// By true label, then by predicted label: how many samples or pixels. Pairs that never came up are
// left out.
using Confusion = std::map<int64_t, std::map<int64_t, int64_t>>;

// A row for each true class, and a column for each predicted one. It hands over a row at a time.
void write_confusion_csv(const Confusion& confusion, const std::vector<std::string>& names,
                         const std::function<void(std::string_view)>& write);

}  // namespace cortado::framework
