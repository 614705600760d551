#include "apps/cortado/launch.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "apps/mpi/module.hpp"
#include "framework/log.hpp"

namespace cortado::app {

using namespace framework;

namespace {

// Open MPI's launcher, MPICH's, then srun. SLURM_NTASKS is left out, since a batch script has it
// even where it runs a single process.
int launched_ranks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* value = std::getenv(name)) return std::atoi(value);
  }
  return 1;
}

// The module is beside the command in a build, and in lib/cortado in an install.
const MpiModule& open_module() {
  const std::filesystem::path folder =
      std::filesystem::read_symlink("/proc/self/exe").parent_path();
  for (const char* place : {".", "../lib/cortado"}) {
    const std::filesystem::path path = folder / place / "libcortado_mpi.so";
    if (!std::filesystem::exists(path)) continue;
    // Global, because MPI's own plug-ins look for its symbols.
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
    void* module = library != nullptr ? dlsym(library, kMpiModuleSymbol) : nullptr;
    if (module != nullptr) return *static_cast<const MpiModule*>(module);
    fail("cannot load MPI: {}; install the MPI that Cortado was built with, or build again",
         dlerror());
  }
  fail(
      "several ranks were started, but this build has no libcortado_mpi.so; install MPI (on "
      "Debian, libopenmpi-dev) and build again");
}

void report(const std::string& message) {
  std::fputs(("cortado: " + message + "\n").c_str(), stderr);
}

// Ends the process if a call does not return in time. MPI has no way to give up on a collective.
class Watchdog {
 public:
  explicit Watchdog(int seconds)
      : seconds_(seconds), thread_([this](const std::stop_token& stop) { watch(stop); }) {}

  // `purpose` completes "waited for the others to".
  void guard(const char* purpose, const std::function<void()>& call) {
    ticks_ = 0;
    purpose_ = purpose;
    call();
    purpose_ = nullptr;
  }
  void set_rank(int rank) { rank_ = rank; }

 private:
  // It counts ticks instead of reading a clock, so that a suspended job survives its resumption.
  void watch(const std::stop_token& stop) {
    constexpr int64_t kTicksPerSecond = 10;
    while (!stop.stop_requested()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1000 / kTicksPerSecond));
      const char* purpose = purpose_;
      if (purpose == nullptr || ++ticks_ <= seconds_ * kTicksPerSecond) continue;
      const int rank = rank_;
      report(
          fmt::format("{} waited {} s for the others to {}, so one of them is dead or stuck; if it "
                      "is only slow, raise -rank_timeout",
                      rank < 0 ? "a rank" : fmt::format("rank {}", rank), seconds_, purpose));
      std::_Exit(1);
    }
  }

  const int seconds_;
  std::atomic<int> rank_ = -1;
  std::atomic<int64_t> ticks_ = 0;
  std::atomic<const char*> purpose_ = nullptr;
  std::jthread thread_;
};

// For the CPU, whose streams have always finished their work.
class MpiRanks : public Ranks {
 public:
  explicit MpiRanks(int timeout) : mpi_(open_module()), watchdog_(timeout) {
    watchdog_.guard("start", [&] { mpi_.start(&rank_, &count_); });
    watchdog_.set_rank(rank_);
  }

  void average(float* values, int64_t count, Stream& /*stream*/) override {
    constexpr int64_t kMostAtOnce = 1 << 24;  // MPI counts in ints, and may copy what it is given
    for (int64_t first = 0; first < count; first += kMostAtOnce) {
      const int64_t length = std::min(kMostAtOnce, count - first);
      watchdog_.guard("add up gradients", [&] { mpi_.average_floats(values + first, length); });
    }
  }

  std::vector<double> sum(std::vector<double> values) override {
    watchdog_.guard(kCatchUp, [&] { mpi_.sum_doubles(values.data(), values.size()); });
    return values;
  }

  std::vector<std::string> gather(const std::string& text) override {
    std::vector<uint64_t> sizes(count_);
    const uint64_t size = text.size();
    watchdog_.guard(kCatchUp, [&] { mpi_.gather(&size, sizeof(size), sizes.data()); });
    std::vector<std::string> texts(count_);
    const uint64_t longest = *std::max_element(sizes.begin(), sizes.end());
    if (longest == 0) return texts;
    const std::string own = text + std::string(longest - size, ' ');
    std::string all(longest * count_, ' ');
    watchdog_.guard(kCatchUp, [&] { mpi_.gather(own.data(), longest, all.data()); });
    for (int i = 0; i < count_; ++i) texts[i] = all.substr(i * longest, sizes[i]);
    return texts;
  }

  void finish() { watchdog_.guard("finish", mpi_.finish); }
  void abort() { watchdog_.guard("end", mpi_.abort); }

 private:
  static constexpr const char* kCatchUp = "catch up";

  const MpiModule& mpi_;
  Watchdog watchdog_;
};

}  // namespace

void run_as_rank(int timeout, const std::function<void(const std::shared_ptr<Ranks>&)>& work) {
  const int launched = launched_ranks();
  if (launched <= 1) return work(std::make_shared<Ranks>());
  const auto ranks = std::make_shared<MpiRanks>(timeout);
  if (ranks->rank() > 0) set_log_level(Severity::error);
  try {
    require(ranks->count() == launched,
            "{} ranks were started, but MPI joined {}; use the mpirun of the MPI that Cortado was "
            "built with, or srun --mpi=pmix",
            launched, ranks->count());
    work(ranks);
    return ranks->finish();
  } catch (const SharedError& error) {
    if (ranks->rank() == 0) report(error.what());
    ranks->finish();
  } catch (const std::exception& error) {
    report(fmt::format("rank {}: {}", ranks->rank(), error.what()));
    ranks->abort();
  }
  std::_Exit(1);
}

}  // namespace cortado::app
