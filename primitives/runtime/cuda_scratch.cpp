#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "cuda/host.hpp"
#include "runtime/scratch.hpp"

namespace cortado {
namespace {

// What one captured graph holds.
struct Capture {
  // Streams that join a capture are branches of its graph, and run at once.
  std::map<std::pair<cudaStream_t, std::thread::id>, Scratch> branches;
  std::set<std::shared_ptr<const void>> kept;
};

class Captures {
 public:
  // Never destroyed: the driver may report a graph's end during exit.
  static Captures& all() {
    static auto* captures = new Captures;
    return *captures;
  }

  // Calls use(capture) if the stream is being captured.
  template <class Use>
  void visit(const Stream& stream, Use use) {
    if (state_of(stream).internal || stream.native() == nullptr) return;
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    Id id = 0;
    cudaGraph_t graph = nullptr;
    check_cuda(cudaStreamGetCaptureInfo(cuda_stream(stream), &status, &id, &graph),
               "asking whether a stream is being captured");
    if (status != cudaStreamCaptureStatusActive) return;
    const std::lock_guard lock(mutex_);
    if (!entries_.contains(id)) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.ended.load(); });
      watch(graph, entries_[id].ended);
    }
    use(entries_.at(id).capture);
  }

 private:
  using Id = unsigned long long;  // NOLINT(google-runtime-int): CUDA's type
  struct Entry {
    Capture capture;
    std::atomic<bool> ended = false;
  };

  // The flag is set once the graph and its executables are destroyed and their launches are done.
  // That happens on a thread that may not call CUDA, so the next capture does the freeing.
  static void watch(cudaGraph_t graph, std::atomic<bool>& ended) {
    cudaUserObject_t object = nullptr;
    const auto end = [](void* flag) { *static_cast<std::atomic<bool>*>(flag) = true; };
    check_cuda(cudaUserObjectCreate(&object, &ended, end, 1, cudaUserObjectNoDestructorSync),
               "cudaUserObjectCreate");
    check_cuda(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
               "cudaGraphRetainUserObject");
  }

  std::mutex mutex_;
  std::map<Id, Entry> entries_;
};

Scratch& scratch_of(const Stream& stream) {
  const bool per_thread = cuda_stream(stream) == cudaStreamPerThread;
  const std::pair branch(cuda_stream(stream),
                         per_thread ? std::this_thread::get_id() : std::thread::id());
  Scratch* captured = nullptr;
  Captures::all().visit(stream, [&](Capture& capture) { captured = &capture.branches[branch]; });
  if (captured != nullptr) return *captured;
  thread_local std::map<int, Scratch> of_this_thread;  // by GPU
  return per_thread ? of_this_thread[stream.device().index] : state_of(stream).scratch;
}

}  // namespace

unsigned* stream_counters(const Stream& stream) {
  const DeviceScope scope(stream.device());
  Handle& counters = scratch_of(stream).counters;
  if (!counters) counters = scope->allocate_zeros(kStreamCounters * sizeof(unsigned));
  return static_cast<unsigned*>(counters.get());
}

void* stream_workspace(const Stream& stream, size_t bytes) {
  if (bytes == 0) return nullptr;
  const DeviceScope scope(stream.device());
  std::vector<Buffer>& workspaces = scratch_of(stream).workspaces;
  const size_t held = workspaces.empty() ? 0 : workspaces.back().size();
  if (held < bytes) workspaces.emplace_back(stream.device(), std::max(bytes, 2 * held));
  return workspaces.back().data();
}

void keep_for_capture(const Stream& stream, std::shared_ptr<const void> object) {
  const DeviceScope scope(stream.device());
  Captures::all().visit(stream, [&](Capture& capture) { capture.kept.insert(std::move(object)); });
}

}  // namespace cortado
