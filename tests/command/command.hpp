// Runs the real command in a scratch folder.
#pragma once

#include <fmt/core.h>
#include <sys/wait.h>

#include <regex>

#include "data/files.hpp"
#include "support/scratch.hpp"

namespace cortado::test {

inline const std::string kModels = CORTADO_ROOT "/models/";

// The number that the pattern captures, at each of its matches.
inline std::vector<double> numbers_in(const std::string& text, const std::regex& pattern) {
  std::vector<double> numbers;
  for (std::sregex_iterator it(text.begin(), text.end(), pattern), end; it != end; ++it) {
    numbers.push_back(std::stod((*it)[1]));
  }
  return numbers;
}

class CommandTest : public testing::Test {
 protected:
  // Returns the exit status, and leaves all output in `log`.
  int shell(const std::string& script) {
    const int status = std::system(fmt::format("({}) >log 2>&1", script).c_str());
    log = data::read_file("log");
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }
  int run(const std::string& arguments) { return shell("'" CORTADO_COMMAND "' " + arguments); }
  const std::string& succeed(const std::string& arguments) {
    EXPECT_EQ(run(arguments), 0) << log;
    return log;
  }
  // The number that follows the last of these words in the log.
  double number_after(const std::string& words) const {
    expect_holds(log, words);
    return std::atof(log.substr(log.rfind(words) + words.size()).c_str());
  }

  std::string log;

 private:
  ScratchFolder folder_;
};

}  // namespace cortado::test
