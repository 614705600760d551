#include "framework/distributed/launch.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "framework/config/settings.hpp"
#include "framework/distributed/local_ranks.hpp"
#include "framework/distributed/nccl.hpp"
#include "framework/distributed/watchdog.hpp"
#include "framework/log_output.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {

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
const HostCollectives& open_module() {
  const std::filesystem::path folder =
      std::filesystem::read_symlink("/proc/self/exe").parent_path();
  for (const char* place : {".", "../lib/cortado"}) {
    const std::filesystem::path path = folder / place / "libcortado_mpi.so";
    if (!std::filesystem::exists(path)) continue;
    // Global, because MPI's own plug-ins look for its symbols.
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
    void* module = library != nullptr ? dlsym(library, kMpiModuleSymbol) : nullptr;
    if (module != nullptr) return *static_cast<const HostCollectives*>(module);
    fail("cannot load MPI: {}; install the MPI that Cortado was built with, or build again",
         dlerror());
  }
  fail(
      "several ranks were started, but this build has no libcortado_mpi.so; install MPI (on "
      "Debian, libopenmpi-dev) and build again");
}

std::vector<int> listed_gpus(const std::string& list) {
  std::vector<int> gpus;
  if (list.empty() || list == "all") {
    for (int i = 0; i < cuda_device_count(); ++i) {
      if (cuda_device_is_supported(i)) gpus.push_back(i);
    }
  } else {
    for (const std::string& item : split_commas(list))
      gpus.push_back(parse_count(item, "each GPU in -gpu " + list));
  }
  return gpus;
}

// The driver starts threads, which must leave signals to a supervisor's own wait for them.
int count_gpus(const std::string& list) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  const size_t count = listed_gpus(list).size();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return static_cast<int>(count);
}

// The host's collectives carry everything for CPU ranks, and all but the gradients for GPU ranks.
class SeveralRanks : public Ranks {
 public:
  SeveralRanks(const HostCollectives& host, const RankPlan& plan)
      : host_(host), plan_(plan), watchdog_(plan.timeout) {
    watchdog_.guard("start", [&] { host_.start(&rank_, &count_); });
    watchdog_.set_rank(rank_);
    char name[256] = {};
    gethostname(name, sizeof(name) - 1);
    const std::vector<std::string> hosts = SeveralRanks::gather(name);
    local_rank_ = std::count(hosts.begin(), hosts.begin() + rank_, hosts[rank_]);
    local_count_ = std::ranges::count(hosts, hosts[rank_]);
  }

  // A list of one serves where the launcher shows each rank only its own GPU.
  int own_gpu(int configured) const override {
    const std::vector<int> gpus = listed_gpus(plan_.gpus);
    if (gpus.size() <= 1) return gpus.empty() || plan_.gpus.empty() ? configured : gpus[0];
    require(local_count_ <= std::ssize(gpus),
            "{} ranks were started on a machine with {} GPUs for them; start one for each GPU",
            local_count_, gpus.size());
    return gpus[local_rank_];
  }

  void connect(const Device& device) override {
    if (!device.is_cuda()) return;
    const std::vector<int> gpus = listed_gpus(plan_.gpus);
    const bool shared = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
    if (shared) log_warning("Ranks share a GPU, which is slow: it serves for tests");
    ring_ = connect_gpus(*this, device, {local_count_ == count_, shared}, plan_.timeout);
  }

  void average(void* values, DataType type, int64_t count, Stream& stream) override {
    if (ring_) return ring_->average(values, type, count, stream);
    if (type == DataType::f32) return average_on_host(static_cast<float*>(values), count);
    // MPI has no 16-bit floats.
    const Tensor narrow = Tensor::packed(type, {count});
    std::vector<float> wide(count);
    load_values(narrow, values, wide.data());
    average_on_host(wide.data(), count);
    store_values(narrow, wide.data(), values);
  }

  std::vector<double> sum(std::vector<double> values) override {
    watchdog_.guard(kCatchUp, [&] { host_.sum_doubles(values.data(), values.size()); });
    return values;
  }

  std::vector<std::string> gather(const std::string& text) override {
    std::vector<uint64_t> sizes(count_);
    const uint64_t size = text.size();
    watchdog_.guard(kCatchUp, [&] { host_.gather(&size, sizeof(size), sizes.data()); });
    std::vector<std::string> texts(count_);
    const uint64_t longest = *std::max_element(sizes.begin(), sizes.end());
    if (longest == 0) return texts;
    const std::string own = text + std::string(longest - size, ' ');
    std::string all(longest * count_, ' ');
    watchdog_.guard(kCatchUp, [&] { host_.gather(own.data(), longest, all.data()); });
    for (int i = 0; i < count_; ++i) texts[i] = all.substr(i * longest, sizes[i]);
    return texts;
  }

  void finish() {
    ring_.reset();
    watchdog_.guard("finish", host_.finish);
  }
  void abort() { watchdog_.guard("end", host_.abort); }

 private:
  static constexpr const char* kCatchUp = "catch up";

  void average_on_host(float* values, int64_t count) {
    constexpr int64_t kMostAtOnce = 1 << 24;  // MPI counts in ints, and may copy what it is given
    for (int64_t first = 0; first < count; first += kMostAtOnce) {
      const int64_t length = std::min(kMostAtOnce, count - first);
      watchdog_.guard("add up gradients", [&] { host_.average_floats(values + first, length); });
    }
  }

  const HostCollectives& host_;
  const RankPlan plan_;
  Watchdog watchdog_;
  int64_t local_rank_ = 0, local_count_ = 1;  // among the ranks of this machine
  std::unique_ptr<GpuRing> ring_;
};

}  // namespace

void run_as_rank(const RankPlan& plan,
                 const std::function<void(const std::shared_ptr<Ranks>&)>& work) {
  const HostCollectives* local = local_collectives();
  const int launched = launched_ranks();
  if (local == nullptr && launched <= 1) {
    const int wanted = plan.gpus.empty() ? plan.cpu_ranks : count_gpus(plan.gpus);
    if (wanted > 1) supervise_local_ranks(wanted);
    return work(std::make_shared<Ranks>());
  }
  const auto ranks =
      std::make_shared<SeveralRanks>(local != nullptr ? *local : open_module(), plan);
  if (ranks->rank() > 0) set_log_level(Severity::error);
  try {
    require(local != nullptr || ranks->count() == launched,
            "{} ranks were started, but MPI joined {}; use the mpirun of the MPI that Cortado was "
            "built with, or srun --mpi=pmix",
            launched, ranks->count());
    work(ranks);
    return ranks->finish();
  } catch (const SharedError& error) {
    if (ranks->rank() == 0) report_failure(error.what());
    ranks->finish();
  } catch (const std::exception& error) {
    report_failure(fmt::format("rank {}: {}", ranks->rank(), error.what()));
    ranks->abort();
  }
  std::_Exit(1);
}

}  // namespace cortado::framework
