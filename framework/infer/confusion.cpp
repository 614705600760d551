#include "framework/infer/confusion.hpp"

#include "framework/quoting.hpp"

namespace cortado::framework {

void write_confusion_csv(const Confusion& confusion, const std::vector<std::string>& names,
                         const std::function<void(std::string_view)>& write) {
  std::string text = "true/predicted";
  for (const std::string& name : names) text += "," + csv_field(name);
  write(text + "\n");
  for (int64_t i = 0; i < std::ssize(names); ++i) {
    text = csv_field(names[i]);
    std::vector<int64_t> row(names.size());
    if (confusion.contains(i)) {
      for (const auto& [predicted, count] : confusion.at(i)) row[predicted] = count;
    }
    for (const int64_t count : row) text += count == 0 ? ",0" : "," + std::to_string(count);
    write(text + "\n");
  }
}

}  // namespace cortado::framework
