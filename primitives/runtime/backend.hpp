// What Stream, Event and Buffer ask of a kind of device. Handles are the back end's own.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cortado/device.hpp"

namespace cortado {

using Handle = std::shared_ptr<void>;

class Backend {
 public:
  virtual ~Backend() = default;

  // Makes the device this thread's current one, and returns the one that was.
  virtual int select(int index) = 0;
  virtual size_t free_bytes() = 0;
  // Null if there is not enough memory.
  virtual Handle allocate(size_t bytes, bool pinned) = 0;
  // Usable from any stream on return, even while this thread is capturing.
  virtual Handle allocate_zeros(size_t bytes) = 0;

  // When two streams have blocks waiting, an `urgent` one's go first.
  virtual Handle create_stream(bool urgent) = 0;
  virtual void copy(void* stream, void* to, const void* from, size_t bytes) = 0;
  virtual void fill(void* stream, void* to, int byte, size_t bytes) = 0;
  virtual void wait(void* stream, void* event) = 0;
  virtual void synchronize_stream(void* stream) = 0;

  virtual Handle create_event() = 0;
  virtual void record(void* event, void* stream) = 0;
  // For use under capture, where record() only orders the captured work.
  virtual void record_when_replayed(void* event, void* stream) { record(event, stream); }
  virtual bool reached(void* event) = 0;
  virtual void synchronize_event(void* event) = 0;
  virtual double seconds_between(void* start, void* end) = 0;

  // Returns a function that queues on a stream what `work` queues on `stream`. A GPU calls `work`
  // once, now, and keeps a CUDA graph; the CPU calls it at each replay.
  using Replay = std::function<void(Stream&)>;
  virtual Replay capture(Stream& stream, const std::function<void(Stream&)>& work) = 0;
};

Backend& cpu_backend();
Backend& cuda_backend();
// Throws for a device that is only described.
Backend& backend(const Device& device);

// Keeps a device current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(const Device& device)
      : backend_(backend(device)), previous_(backend_.select(device.index)) {}
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { backend_.select(previous_); }

  Backend* operator->() const { return &backend_; }

 private:
  Backend& backend_;
  int previous_;
};

// Device memory for work that runs in order. See runtime/scratch.hpp.
struct Scratch {
  Handle counters;
  std::vector<Buffer> workspaces;  // each at least twice the one before, which may still be in use
};

struct Stream::State {
  Device device;
  Handle owned;  // empty for a borrowed stream
  void* native = nullptr;
  Scratch scratch;
  // Only the library captures it, into graphs that never run at once, so they can share `scratch`.
  bool internal = false;
};

inline Stream::State& state_of(const Stream& stream) { return *stream.state_; }

}  // namespace cortado
