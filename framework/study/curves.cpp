#include "framework/study/curves.hpp"

#include <fmt/core.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>

namespace cortado::framework {
namespace {

class LogReader {
 public:
  explicit LogReader(Curves& curves) : curves_(curves) {}

  void read(const char* line) {
    // Only the start of a message counts, since the rest may quote a user's names.
    if (const char* message = after(line, "] ")) line = message;
    if (const char* untagged = after(line, "] "); untagged != nullptr && line[0] == '[')
      line = untagged;
    line += std::strspn(line, " ");
    const auto begins = [&](std::string_view words) {
      return std::string_view(line).starts_with(words) ? line + words.size() : nullptr;
    };
    if (const char* rest = begins("Iteration ");
        rest && std::sscanf(rest, "%" SCNd64, &iteration_) == 1) {
      if (const char* loss = after(line, ", loss = ")) add("loss", loss);
      if (const char* rate = after(line, ", lr = ")) add("rate", rate);
      if (after(line, " iter/s")) add("iterations_per_second", after(rest, "("));
      if (const char* net = after(line, "Testing net (#")) {
        const int index = std::atoi(net);
        test_prefix_ = index == 0 ? "test/" : fmt::format("test{}/", index);
      }
      seen_.clear();
    } else if (const char* output = begins("Train net output #")) {
      add_output("train/", output);
    } else if (const char* tested = begins("Test net output #")) {
      add_output(test_prefix_, tested);
    }
  }

 private:
  // Where the text goes on after these words, or null.
  static const char* after(const char* text, std::string_view words) {
    const size_t at = std::string_view(text).find(words);
    return at == std::string_view::npos ? nullptr : text + at + words.size();
  }

  void add(const std::string& name, const char* number) {
    if (number == nullptr) return;
    char* end = nullptr;
    const double value = std::strtod(number, &end);
    if (end != number) add_point(curves_, name, iteration_, value);
  }

  // Such as "1: loss = 0.5 (* 1 = 0.5 loss)". An output of several values repeats its name.
  void add_output(const std::string& prefix, const char* text) {
    const char* name = after(text, ": ");
    const char* value = name ? after(name, " = ") : nullptr;
    if (value == nullptr) return;
    const std::string key = prefix + std::string(name, value - 3);
    const int repeat = seen_[key]++;
    add(repeat == 0 ? key : fmt::format("{}[{}]", key, repeat), value);
  }

  Curves& curves_;
  int64_t iteration_ = 0;
  std::string test_prefix_ = "test/";
  std::map<std::string, int> seen_;
};

}  // namespace

void add_point(Curves& curves, const std::string& name, int64_t iteration, double value) {
  auto& points = curves[name];
  while (!points.empty() && points.back().first >= iteration) points.pop_back();
  points.emplace_back(iteration, value);
}

Curves curves_of_log(const std::vector<data::Line>& lines) {
  Curves curves;
  LogReader log(curves);
  for (const data::Line& line : lines) log.read(line.text.c_str());
  return curves;
}

}  // namespace cortado::framework
