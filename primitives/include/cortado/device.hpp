// Devices, and the streams, events and memory that belong to them. The CPU is a device too: its
// streams run each call before returning, so one code path serves both.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace cortado {

enum class DeviceKind { cpu, cuda };

// What planning needs to know about a processor. Plain data.
struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;  // -1 for a card that is described but not present
  std::string name;
  int architecture = 0;     // compute capability times ten: 90 for Hopper
  int processors = 1;       // multiprocessors, or CPU threads
  size_t shared_bytes = 0;  // the most shared memory that one block may ask for
  size_t cache_bytes = 0;   // L2
  size_t memory_bytes = 0;
  // Rates that real kernels sustain, for cost models and floors.
  double bytes_per_second = 0;
  double fp32_flops = 0;
  double tensor_flops = 0;  // 16-bit; TF32 runs at half of it
  // What the kernels that this card loads were compiled for. It is below `architecture` where the
  // build has only older code, and decides which instructions those kernels hold.
  int code_architecture = 0;

  static Device cpu();
  // Opens this GPU and no other. Throws, naming the cause and the cure, if it cannot be used.
  static Device cuda(int index = 0);
  // A card by name: "t4", "a100", "l4", "rtx4090", "h100", "h200", "b200" or "rtx5090". Engines can
  // be chosen for it; nothing can run. CORTADO_AS_CARD limits what cuda() gives to one of these.
  static Device described(const std::string& card);

  bool is_cuda() const { return kind == DeviceKind::cuda; }
  size_t free_bytes() const;
};

// The number of GPUs that the driver shows; 0 with no driver, or in a build without CUDA.
// Opening a GPU takes some of its memory; this and the next function open none.
int cuda_device_count();
// False if there is no such GPU, or it is older than all that this build has code for.
bool cuda_device_is_supported(int index);
// Why Device::cuda(index) would throw, or "" if it would not. It opens that GPU.
std::string why_no_cuda(int index = 0);
// Such as "0.1.0".
std::string version();

class Event;

// An in-order queue of work. Use each stream from one thread at a time. CUDA graphs that are
// captured on it share no memory of the library's, so they may be replayed at once.
class Stream {
 public:
  explicit Stream(const Device& device);
  // Borrows the caller's cudaStream_t.
  Stream(const Device& device, void* native);
  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  ~Stream();

  const Device& device() const;
  void* native() const;

  // Copies between any two of host and device memory. A pageable host source may be reused on
  // return; any other memory is in use until the stream gets there.
  void copy(void* to, const void* from, size_t bytes);
  void fill(void* to, int byte, size_t bytes);
  // Later work on this stream starts after the event's last recorded point.
  void wait(const Event& event);
  void synchronize();

  struct State;

 private:
  friend State& state_of(const Stream& stream);
  std::unique_ptr<State> state_;
};

// A point in a stream.
class Event {
 public:
  explicit Event(const Device& device);
  Event(Event&&) noexcept;
  Event& operator=(Event&&) noexcept;
  ~Event();

  void record(Stream& stream);
  // An event that was never recorded counts as reached.
  bool reached() const;
  void synchronize() const;
  // Waits for this event.
  double seconds_since(const Event& start) const;

 private:
  friend class Stream;
  struct State;
  std::unique_ptr<State> state_;
};

// What a Buffer's address is a multiple of, and a workspace's or an arena's must be.
constexpr size_t kMemoryAlignment = 256;

// Uninitialised memory, aligned to 256 bytes.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Device& device, size_t bytes);
  // Host memory that `device` copies to and from without the host's help.
  static Buffer pinned(const Device& device, size_t bytes);

  void* data() const { return data_.get(); }
  size_t size() const { return size_; }

 private:
  std::shared_ptr<void> data_;  // copies of a Buffer share its memory
  size_t size_ = 0;
};

// Bytes that Buffers hold on devices of this kind, the library's own included.
struct MemoryUse {
  size_t now = 0;
  size_t peak = 0;
};
MemoryUse memory_use(DeviceKind kind);
void reset_peak_memory(DeviceKind kind);

}  // namespace cortado
