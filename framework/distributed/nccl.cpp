#include "framework/distributed/nccl.hpp"

#include <dlfcn.h>
#include <nccl.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>

#include "framework/distributed/watchdog.hpp"
#include "framework/log_output.hpp"

namespace cortado::framework {

namespace {

// A value that the user has set stays.
void set_default(const char* name, const std::string& value) { setenv(name, value.c_str(), 0); }

// Loaded when it is first needed, so that programs start without it.
struct Library {
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRank) init_rank;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclCommGetAsyncError) get_async_error;
  decltype(&ncclCommDestroy) destroy;
  decltype(&ncclGetErrorString) error_string;
  decltype(&ncclGetLastError) last_error;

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

class Nccl : public GpuRing {
 public:
  Nccl(Ranks& ranks, const Device& device, Neighbours neighbours, int timeout);
  ~Nccl() override;
  void average(void* values, DataType type, int64_t count, Stream& stream) override;

 private:
  void check(ncclResult_t result) const;
  void monitor(const std::stop_token& stop);

  const Library* library_ = nullptr;
  const Device device_;
  const int rank_;
  ncclComm_t communicator_ = nullptr;
  Watchdog watchdog_;

  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::deque<Event> unfinished_;  // one after each average
  std::jthread monitor_;
};

Nccl::Nccl(Ranks& ranks, const Device& device, Neighbours neighbours, int timeout)
    : device_(device), rank_(ranks.rank()), watchdog_(timeout) {
  watchdog_.set_rank(rank_);
  const auto [one_machine, shares_gpu] = neighbours;
  if (one_machine) {
    set_default("NCCL_SOCKET_IFNAME", "lo");
    if (shares_gpu) set_default("NCCL_IB_DISABLE", "1");
  }
  // NCCL refuses two ranks on one GPU, unless it takes them for different machines.
  if (shares_gpu) setenv("NCCL_HOSTID", fmt::format("cortado-rank-{}", rank_).c_str(), 1);

  ncclUniqueId id{};
  ranks.together([&] {
    static const Library kLibrary;
    library_ = &kLibrary;
    if (rank_ == 0) check(library_->get_unique_id(&id));
  });
  ranks.gather({id.internal, sizeof(id.internal)})[0].copy(id.internal, sizeof(id.internal));
  ncclResult_t result = ncclSuccess;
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

void Nccl::check(ncclResult_t result) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail(
      "NCCL failed: {}. {} Check that every rank is alive and has a GPU of its own; "
      "NCCL_DEBUG=WARN says more",
      library_->error_string(result), library_->last_error(communicator_));
}

void Nccl::average(void* values, DataType type, int64_t count, Stream& stream) {
  check(library_->all_reduce(values, values, count,
                             type == DataType::bf16 ? ncclBfloat16 : ncclFloat32, ncclAvg,
                             communicator_, static_cast<cudaStream_t>(stream.native())));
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
        ncclResult_t result = ncclSuccess;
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

}  // namespace

std::unique_ptr<GpuRing> connect_gpus(Ranks& ranks, const Device& device, Neighbours neighbours,
                                      int timeout) {
  return std::make_unique<Nccl>(ranks, device, neighbours, timeout);
}

}  // namespace cortado::framework
