// The CPU as a device. Every call finishes before it returns, so streams need no state.
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "runtime/backend.hpp"
#include "runtime/numeric.hpp"
#include "runtime/parallel.hpp"

namespace cortado {
namespace {

using Clock = std::chrono::steady_clock;
constexpr size_t kHugePageBytes = size_t{2} << 20;

// What follows the colon on the first line of a /proc file that starts with `key`.
std::string proc_entry(const char* path, const std::string& key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t start = line.find_first_not_of(" \t", line.find(':') + 1);
    if (line.starts_with(key) && start != std::string::npos) return line.substr(start);
  }
  return "";
}

size_t physical_bytes() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

class HostBackend final : public Backend {
 public:
  int select(int /*index*/) override { return 0; }
  size_t free_bytes() override {
    const std::string kibibytes = proc_entry("/proc/meminfo", "MemAvailable");
    return kibibytes.empty() ? physical_bytes() : std::stoull(kibibytes) * 1024;
  }
  Handle allocate(size_t bytes, bool /*pinned*/) override {
    // Linux would promise more than it has, and kill the process when the pages are touched.
    if (bytes > physical_bytes()) return nullptr;
    if (bytes < 4 * kHugePageBytes)
      return {std::aligned_alloc(kMemoryAlignment, round_up(bytes, kMemoryAlignment)), std::free};
    // Streaming through small pages costs a walk of the page tables for every 4 KiB.
    void* memory = std::aligned_alloc(kHugePageBytes, round_up(bytes, kHugePageBytes));
    if (memory != nullptr) madvise(memory, bytes, MADV_HUGEPAGE);
    return {memory, std::free};
  }
  Handle allocate_zeros(size_t bytes) override { return {std::calloc(bytes, 1), std::free}; }

  Handle create_stream(bool /*urgent*/) override { return nullptr; }
  void copy(void* /*stream*/, void* to, const void* from, size_t bytes) override {
    std::memmove(to, from, bytes);
  }
  void fill(void* /*stream*/, void* to, int byte, size_t bytes) override {
    std::memset(to, byte, bytes);
  }
  void wait(void* /*stream*/, void* /*event*/) override {}
  void synchronize_stream(void* /*stream*/) override {}

  Handle create_event() override { return std::make_shared<Clock::time_point>(); }
  void record(void* event, void* /*stream*/) override { time(event) = Clock::now(); }
  bool reached(void* /*event*/) override { return true; }
  void synchronize_event(void* /*event*/) override {}
  double seconds_between(void* start, void* end) override {
    return std::chrono::duration<double>(time(end) - time(start)).count();
  }

  Replay capture(Stream& /*stream*/, const std::function<void(Stream&)>& work) override {
    return work;
  }

 private:
  static Clock::time_point& time(void* event) { return *static_cast<Clock::time_point*>(event); }
};

}  // namespace

Backend& cpu_backend() {
  static HostBackend instance;
  return instance;
}

Device Device::cpu() {
  static const std::string kModel = proc_entry("/proc/cpuinfo", "model name");
  const int threads = cpu_threads();
  // Rough rates of one core. They only rank engines and scale floors.
  const double flops = cpu_isa() == CpuIsa::avx512 ? 150e9
                       : cpu_isa() == CpuIsa::avx2 ? 90e9
                                                   : 20e9;
  return {.name = kModel.empty() ? "CPU" : kModel,
          .processors = threads,
          .cache_bytes = size_t{512} << 10,
          .memory_bytes = physical_bytes(),
          .bytes_per_second = 15e9 * std::min(threads, 6),
          .fp32_flops = flops * threads,
          .tensor_flops = flops * threads};
}

}  // namespace cortado
