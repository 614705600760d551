// The GPU memory that the library keeps for a stream's work. One handle can stand for several
// queues that run at once: each CUDA graph captured on it, and each thread's cudaStreamPerThread.
// Every such queue has memory of its own, which is freed some time after the queue is gone.
#pragma once

#include <memory>

#include "runtime/backend.hpp"

namespace cortado {

// A workspace for the work that is queued next on this stream. Null for 0 bytes.
void* stream_workspace(const Stream& stream, size_t bytes);

// If the stream is being captured, the object lives for as long as that graph can be launched.
void keep_for_capture(const Stream& stream, std::shared_ptr<const void> object);

}  // namespace cortado
