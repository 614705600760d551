#include "framework/distributed/nccl.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "framework/log_output.hpp"

namespace cortado::framework {

namespace {

// From nccl.h. These have not changed since version 2.10, which brought averages and bf16.
struct UniqueId {
  char bytes[128];
};
constexpr int kSuccess = 0, kInProgress = 7, kFloat32 = 7, kBfloat16 = 9, kAverage = 4;

// A value that the user has set stays.
void set_default(const char* name, const std::string& value) { setenv(name, value.c_str(), 0); }

}  // namespace

struct Nccl::Library {
  int (*get_unique_id)(UniqueId* id);
  int (*init_rank)(void** communicator, int count, UniqueId id, int rank);
  int (*all_reduce)(const void* from, void* to, size_t count, int type, int operation,
                    void* communicator, void* stream);
  int (*get_async_error)(void* communicator, int* result);
  int (*destroy)(void* communicator);
  const char* (*error_string)(int result);
  const char* (*last_error)(void* communicator);

  Library() {
    void* handle = dlopen("libnccl.so.2", RTLD_NOW);
    const auto find = [&]<class Function>(Function*& function, const char* name) {
      function = handle != nullptr ? reinterpret_cast<Function*>(dlsym(handle, name)) : nullptr;
      if (function != nullptr) return;
      fail(
          "several GPUs need NCCL: {}; install libnccl2, or add the folder of libnccl.so.2 to "
          "LD_LIBRARY_PATH",
          dlerror());
    };
    find(get_unique_id, "ncclGetUniqueId");
    find(init_rank, "ncclCommInitRank");
    find(all_reduce, "ncclAllReduce");
    find(get_async_error, "ncclCommGetAsyncError");
    find(destroy, "ncclCommDestroy");
    find(error_string, "ncclGetErrorString");
    find(last_error, "ncclGetLastError");
  }
};

std::vector<std::string> host_names(Ranks& ranks) {
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  return ranks.gather(name);
}

Nccl::Nccl(Ranks& ranks, const Device& device, bool shares_gpu, int timeout)
    : device_(device), rank_(ranks.rank()), watchdog_(timeout) {
  watchdog_.set_rank(rank_);
  const std::vector<std::string> hosts = host_names(ranks);
  if (std::ranges::count(hosts, hosts[0]) == ranks.count()) {
    set_default("NCCL_SOCKET_IFNAME", "lo");
    if (shares_gpu) set_default("NCCL_IB_DISABLE", "1");
  }
  // NCCL refuses two ranks on one GPU, unless it takes them for different machines.
  if (shares_gpu) setenv("NCCL_HOSTID", fmt::format("cortado-rank-{}", rank_).c_str(), 1);

  UniqueId id{};
  ranks.together([&] {
    static const Library kLibrary;
    library_ = &kLibrary;
    if (rank_ == 0) check(library_->get_unique_id(&id));
  });
  ranks.gather({id.bytes, sizeof(id.bytes)})[0].copy(id.bytes, sizeof(id.bytes));
  int result = kSuccess;
  device.free_bytes();  // makes the GPU this thread's current one, which is the one that NCCL takes
  watchdog_.guard("connect their GPUs",
                  [&] { result = library_->init_rank(&communicator_, ranks.count(), id, rank_); });
  check(result);
  monitor_ = std::jthread([this](const std::stop_token& stop) { monitor(stop); });

  // NCCL allocates at its first large message, which must come before a net measures what is free.
  constexpr int64_t kCount = 1 << 20;
  Stream stream(device);
  const Buffer zeros(device, kCount * sizeof(float));
  stream.fill(zeros.data(), 0, zeros.size());
  average(zeros.data(), DataType::f32, kCount, stream);
  stream.synchronize();
}

Nccl::~Nccl() {
  monitor_.request_stop();
  monitor_.join();
  watchdog_.guard("disconnect their GPUs", [&] { library_->destroy(communicator_); });
}

void Nccl::check(int result) const {
  if (result == kSuccess || result == kInProgress) return;
  fail(
      "NCCL failed: {}. {} Check that every rank is alive and has a GPU of its own; "
      "NCCL_DEBUG=WARN says more",
      library_->error_string(result), library_->last_error(communicator_));
}

void Nccl::average(void* values, DataType type, int64_t count, Stream& stream) {
  check(library_->all_reduce(values, values, count, type == DataType::bf16 ? kBfloat16 : kFloat32,
                             kAverage, communicator_, stream.native()));
  Event finished(device_);
  finished.record(stream);
  const std::lock_guard lock(mutex_);
  unfinished_.push_back(std::move(finished));
  queued_.notify_one();
}

// After a failure an average may never finish, and the main thread may be in any wait for the GPU.
// So this thread polls each one, under the watchdog.
void Nccl::monitor(const std::stop_token& stop) try {
  device_.free_bytes();  // makes the GPU this thread's current one
  while (true) {
    std::unique_lock lock(mutex_);
    if (!queued_.wait(lock, stop, [&] { return !unfinished_.empty(); })) return;
    const Event oldest = std::move(unfinished_.front());
    unfinished_.pop_front();
    lock.unlock();
    watchdog_.guard("add up gradients", [&] {
      while (!oldest.reached()) {
        int result = kSuccess;
        check(library_->get_async_error(communicator_, &result));
        check(result);
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    });
  }
} catch (const std::exception& error) {
  report_failure(fmt::format("rank {}: {}", rank_, error.what()));
  std::_Exit(1);
}

}  // namespace cortado::framework
