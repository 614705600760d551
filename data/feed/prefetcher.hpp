// Keeps batches coming while the device computes.
//
// Threads fill a ring of pinned buffers. On a GPU a batch crosses the bus on a stream of its own,
// into a staging buffer, while the step before it runs; a short copy within the device then puts it
// at the fixed address that the replayed graph reads.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "cortado/device.hpp"
#include "data/feed/feed.hpp"

namespace cortado::data {

// Where each field of a batch starts, in bytes. The last entry is the size of the whole.
std::vector<size_t> batch_offsets(const std::vector<Tensor>& fields);

class Prefetcher {
 public:
  // `depth` batches are prepared ahead. 0 threads means as many as suit the device.
  Prefetcher(std::shared_ptr<const Feed> feed, const Device& device, int depth = 4,
             int threads = 0);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  // Queues the copy of this batch to `to`, laid out by batch_offsets(). Any batch may be asked for,
  // but the one after the last is the one that is ready. Throws what filling it threw.
  void load(uint64_t key, int64_t batch, void* to, Stream& stream);
  // How long load() has waited for the threads so far.
  double seconds_waited() const { return seconds_waited_; }

 private:
  struct Slot {
    Buffer memory;
    int64_t unfilled = 0;  // samples
    std::exception_ptr error;
  };

  void start(uint64_t key, int64_t batch);
  void stop();
  void work();
  Slot& slot_of(int64_t batch) { return ring_[batch % ring_.size()]; }

  const std::shared_ptr<const Feed> feed_;
  const std::vector<size_t> offsets_;
  const int thread_count_;
  std::vector<Slot> ring_;
  Buffer staging_;
  Stream copy_stream_;
  Event copied_;    // the last batch has left its pinned buffer
  Event consumed_;  // it has left the staging buffer too
  std::vector<std::thread> threads_;
  double seconds_waited_ = 0;

  std::mutex mutex_;  // guards what follows, and the slots' counts and errors
  std::condition_variable work_changed_;
  std::condition_variable batch_filled_;
  uint64_t key_ = 0;
  int64_t next_batch_ = 0;     // what load() expects to be asked for
  int64_t oldest_batch_ = 0;   // the first that still holds a slot
  int64_t next_position_ = 0;  // the first sample that no thread has taken
  bool stopping_ = false;
};

}  // namespace cortado::data
