#include "cortado/device.hpp"

#include <mutex>

#include "cortado/require.hpp"
#include "runtime/backend.hpp"
#include "runtime/build_config.hpp"

#if CORTADO_WITH_CUDA
#include "cuda/host.hpp"
#endif

namespace cortado {
namespace {

class MemoryLedger {
 public:
  static MemoryLedger& of(DeviceKind kind) {
    // Never destroyed: Buffers in other static objects may be freed after it would have been.
    static auto* ledgers = new MemoryLedger[2];
    return ledgers[static_cast<int>(kind)];
  }
  MemoryUse change(int64_t bytes, bool reset_peak = false) {
    const std::lock_guard lock(mutex_);
    use_.now += static_cast<size_t>(bytes);
    use_.peak = reset_peak ? use_.now : std::max(use_.peak, use_.now);
    return use_;
  }

 private:
  std::mutex mutex_;
  MemoryUse use_;
};

Handle allocate(const Device& device, size_t bytes, bool pinned) {
  if (bytes == 0) return nullptr;
  const DeviceScope scope(device);
  Handle memory = scope->allocate(bytes, pinned);
  if (!memory) {
    const Device owner = pinned ? Device::cpu() : device;
    throw Error(fmt::format("cannot allocate {:.1f} MiB on {}, which has {:.1f} MiB free; use a "
                            "smaller batch or free some memory",
                            static_cast<double>(bytes) / (1 << 20), owner.name,
                            static_cast<double>(owner.free_bytes()) / (1 << 20)),
                ErrorKind::out_of_memory);
  }
  MemoryLedger& ledger = MemoryLedger::of(pinned ? DeviceKind::cpu : device.kind);
  const auto size = static_cast<int64_t>(bytes);
  ledger.change(size);
  return {memory.get(), [memory, &ledger, size](void* /*data*/) { ledger.change(-size); }};
}

}  // namespace

#if !CORTADO_WITH_CUDA
Backend& cuda_backend() {
  throw Error(
      "this build has no CUDA support; install CUDA Toolkit 13 or later and build again in a new "
      "build folder",
      ErrorKind::device);
}
int cuda_device_count() { return 0; }
bool cuda_device_is_supported(int /*index*/) { return false; }
Device Device::cuda(int /*index*/) {
  cuda_backend();
  return {};
}
#endif

Backend& backend(const Device& device) {
  require(device.index >= 0, "{} is only described, so nothing can run on it", device.name);
  return device.is_cuda() ? cuda_backend() : cpu_backend();
}

size_t Device::free_bytes() const {
  return index < 0 ? memory_bytes : DeviceScope(*this)->free_bytes();
}

std::string why_no_cuda(int index) {
  try {
    Device::cuda(index);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

std::string version() { return CORTADO_VERSION; }

Stream::Stream(const Device& device) : Stream(device, nullptr) {
  state_->owned = DeviceScope(device)->create_stream(false);
  state_->native = state_->owned.get();
}

Stream::Stream(const Device& device, void* native)
    : state_(new State{.device = device, .native = native}) {
  const DeviceScope scope(device);
#if CORTADO_WITH_CUDA
  if (device.is_cuda())
    state_->scratch.counters = scope->allocate_zeros(kStreamCounters * sizeof(unsigned));
#endif
}

Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

const Device& Stream::device() const { return state_->device; }
void* Stream::native() const { return state_->native; }

void Stream::copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) DeviceScope(device())->copy(native(), to, from, bytes);
}
void Stream::fill(void* to, int byte, size_t bytes) {
  if (bytes > 0) DeviceScope(device())->fill(native(), to, byte, bytes);
}
void Stream::synchronize() { DeviceScope(device())->synchronize_stream(native()); }

struct Event::State {
  Device device;
  Handle handle;
};

void Stream::wait(const Event& event) {
  DeviceScope(device())->wait(native(), event.state_->handle.get());
}

Event::Event(const Device& device)
    : state_(new State{device, DeviceScope(device)->create_event()}) {}
Event::Event(Event&&) noexcept = default;
Event& Event::operator=(Event&&) noexcept = default;
Event::~Event() = default;

void Event::record(Stream& stream) {
  DeviceScope(stream.device())->record(state_->handle.get(), stream.native());
}
bool Event::reached() const { return DeviceScope(state_->device)->reached(state_->handle.get()); }
void Event::synchronize() const {
  DeviceScope(state_->device)->synchronize_event(state_->handle.get());
}
double Event::seconds_since(const Event& start) const {
  synchronize();
  return DeviceScope(state_->device)
      ->seconds_between(start.state_->handle.get(), state_->handle.get());
}

Buffer::Buffer(const Device& device, size_t bytes)
    : data_(allocate(device, bytes, false)), size_(bytes) {}

Buffer Buffer::pinned(const Device& device, size_t bytes) {
  Buffer buffer;
  buffer.data_ = allocate(device, bytes, true);
  buffer.size_ = bytes;
  return buffer;
}

MemoryUse memory_use(DeviceKind kind) { return MemoryLedger::of(kind).change(0); }
void reset_peak_memory(DeviceKind kind) { MemoryLedger::of(kind).change(0, true); }

}  // namespace cortado
