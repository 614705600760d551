#include "framework/bench/program.hpp"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "data/files.hpp"
#include "framework/log.hpp"
#include "framework/study/json.hpp"

namespace cortado::framework {
namespace {

// Only what differs from the defaults, so that a build which lacks a flag can do without.
std::vector<std::string> flags_for(const StudySettings& settings) {
  const RunSettings& run = settings.run;
  // With so wide a tolerance, no result is too noisy to be written.
  std::vector<std::string> flags = {"--json=-", "--tolerance=100"};
  const auto add = [&](const char* flag, const auto& value, bool given) {
    if (given) flags.push_back(fmt::format("--{}={}", flag, value));
  };
  add("seconds", settings.seconds, true);
  add("rate", settings.rate, true);
  add("batch", run.batch, run.batch > 0);
  add("level", run.level.value_or(0), run.level.has_value());
  add("memory_limit", run.memory_limit, run.memory_limit > 0);
  add("workspace_limit", run.workspace_limit.value_or(0), run.workspace_limit.has_value());
  for (const auto& [flag, text] : {std::pair("model", settings.model),
                                   {"phase", settings.phase},
                                   {"gpu", run.gpu},
                                   {"precision", run.precision},
                                   {"stage", run.stages},
                                   {"engine", run.engine}})
    add(flag, text, !text.empty());
  for (const std::string& assignment : run.assignments) add("set", assignment, true);
  for (const auto& [flag, on] : {std::pair("--feed", settings.feed),
                                 {"--cpu", run.cpu},
                                 {"--tune", run.tune},
                                 {"--deterministic", run.deterministic},
                                 {"--no_fusion", run.no_fusion},
                                 {"--no_reuse", run.no_reuse},
                                 {"--no_overlap", run.no_overlap},
                                 {"--no_recompute", run.no_recompute}}) {
    if (on) flags.emplace_back(flag);
  }
  return flags;
}

// A file with no name, for a child to write to.
struct Capture {
  Capture() { require(file != nullptr, "cannot make a temporary file: {}", std::strerror(errno)); }
  int descriptor() const { return fileno(file.get()); }
  std::string path() const { return fmt::format("/proc/self/fd/{}", descriptor()); }

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file{std::tmpfile(), std::fclose};
};

// Returns the status as waitpid() gives it.
int run_program(std::vector<std::string> words, const Capture& output, const Capture& log) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  // The time that threads spin while they wait would count as CPU time.
  std::string sleeping = "OMP_WAIT_POLICY=passive";
  std::vector<char*> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) environment.push_back(*entry);
  if (std::getenv("OMP_WAIT_POLICY") == nullptr) environment.push_back(sleeping.data());
  environment.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, log.descriptor(), STDERR_FILENO);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  require(error == 0, "cannot run {}: {}", words[0], std::strerror(error));
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return status;
}

}  // namespace

Benchmark run_benchmark_in(const std::string& program, const StudySettings& settings) {
  std::vector<std::string> words = flags_for(settings);
  words.insert(words.begin(), {program, "bench"});
  const Capture output, log;
  const int status = run_program(words, output, log);
  require(!WIFSIGNALED(status), "{} ended with a signal: {}", program, strsignal(WTERMSIG(status)));
  if (status != 0) {
    const std::vector<data::Line> lines = data::read_lines(log.path());
    fail("{} failed: {}", program, lines.empty() ? "it gave no reason" : lines.back().text);
  }
  try {
    return read_bench(output.path()).benchmarks.at(0);
  } catch (const std::exception&) {
    fail("{} gave no benchmark that this Cortado reads; name a build of `cortado`", program);
  }
}

}  // namespace cortado::framework
