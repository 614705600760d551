// The threads of the CPU's parallel loops.
#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>
#include <vector>

#include "cortado/require.hpp"
#include "runtime/cpu_team.hpp"

namespace cortado {
namespace {

// False if it has not happened in ten seconds.
bool comes_true(const std::atomic<bool>& flag) {
  for (int waits = 0; !flag && waits < 10000; ++waits) usleep(1000);
  return flag;
}

// The thread that does the second of two parts, while the caller is held up in the first.
pthread_t find_helper() {
  pthread_t helper{};
  std::atomic<bool> found = false;
  run_parts(2, [&](int part) {
    if (part == 0) return static_cast<void>(comes_true(found));
    helper = pthread_self();
    found = true;
  });
  return helper;
}

TEST(CpuTeam, RunsEachPartOnceForEachCaller) {
  const auto call_often = [] {
    for (int round = 0; round < 500; ++round) {
      const int parts = 1 + round % 5;
      std::vector<int> runs(2 * parts);
      run_parts(parts, [&](int i) { run_parts(2, [&](int j) { ++runs[2 * i + j]; }); });
      ASSERT_EQ(runs, std::vector<int>(2 * parts, 1));
    }
  };
  const std::jthread other(call_often);
  call_often();
}

TEST(CpuTeam, ThrowsOnceAllPartsHaveEnded) {
  std::atomic<int> ended = 0;
  const auto part = [&](int i) {
    require(i != 1, "it failed");
    usleep(1000);
    ++ended;
  };
  EXPECT_THROW(run_parts(3, part), Error);
  EXPECT_EQ(ended, 2);
  EXPECT_NO_THROW(run_parts(1, part));
}

// On a busy machine a helper can be without a core for many loops. A signal does that here.
TEST(CpuTeam, WaitsForNoHelperThatHasNoCore) {
  static std::atomic<bool> held, released;
  held = released = false;
  const auto hold = [](int /*signal*/) {
    held = true;
    comes_true(released);
    held = false;
  };
  std::jthread([&] {  // so that it has one helper
    const pthread_t helper = find_helper();
    ASSERT_FALSE(pthread_equal(helper, pthread_self()));
    const auto usual = std::signal(SIGUSR1, hold);
    pthread_kill(helper, SIGUSR1);
    ASSERT_TRUE(comes_true(held));
    int done = 0;
    for (int loop = 0; loop < 100; ++loop) run_parts(2, [&](int /*part*/) { ++done; });
    EXPECT_TRUE(held);
    EXPECT_EQ(done, 200);
    released = true;
    std::signal(SIGUSR1, usual);
  })
      .join();
}

TEST(CpuTeam, GivesAForkedChildHelpersOfItsOwn) {
  find_helper();
  const pid_t child = fork();
  if (child == 0) _exit(pthread_equal(find_helper(), pthread_self()));
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace cortado
