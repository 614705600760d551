#include "data/feed/prefetcher.hpp"

#include <algorithm>
#include <chrono>

namespace cortado::data {
namespace {

// On the CPU the net needs the cores more than its data does. The thread that drives a GPU needs
// none of its own: whenever data is short, it sleeps.
int default_threads(const Device& device) {
  const int cores = Device::cpu().processors;
  return std::clamp(device.is_cuda() ? cores : cores / 4, 1, 32);
}

}  // namespace

std::vector<size_t> batch_offsets(const std::vector<Tensor>& fields) {
  constexpr size_t kAlignment = 256;
  std::vector<size_t> offsets = {0};
  for (const Tensor& field : fields) {
    offsets.push_back(offsets.back() + (field.bytes() + kAlignment - 1) / kAlignment * kAlignment);
  }
  return offsets;
}

Prefetcher::Prefetcher(std::shared_ptr<const Feed> feed, const Device& device, int depth,
                       int threads)
    : feed_(std::move(feed)),
      offsets_(batch_offsets(feed_->fields())),
      thread_count_(threads > 0 ? threads : default_threads(device)),
      ring_(std::clamp(depth, 2, 64)),
      copy_stream_(device),
      copied_(device),
      consumed_(device) {
  for (Slot& slot : ring_) slot.memory = Buffer::pinned(device, offsets_.back());
  if (device.is_cuda()) staging_ = Buffer(device, offsets_.back());
}

Prefetcher::~Prefetcher() { stop(); }

void Prefetcher::start(uint64_t key, int64_t batch) {
  stop();
  key_ = key;
  next_batch_ = oldest_batch_ = batch;
  next_position_ = batch * feed_->batch_size();
  stopping_ = false;
  for (Slot& slot : ring_) {
    slot.unfilled = feed_->batch_size();
    slot.error = nullptr;
  }
  for (int i = 0; i < thread_count_; ++i) threads_.emplace_back([this] { work(); });
}

void Prefetcher::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void Prefetcher::work() {
  const int64_t batch_size = feed_->batch_size();
  const std::vector<Tensor>& fields = feed_->fields();
  // Enough samples a turn that taking the lock is cheap beside filling them.
  constexpr int64_t kBytesPerTurn = 256 << 10;
  const int64_t turn =
      std::max<int64_t>(1, kBytesPerTurn * batch_size / static_cast<int64_t>(offsets_.back()));
  std::vector<size_t> row_bytes(fields.size());
  for (size_t i = 0; i < fields.size(); ++i) row_bytes[i] = fields[i].bytes() / batch_size;
  std::vector<std::byte*> rows(fields.size());

  std::unique_lock lock(mutex_);
  while (true) {
    work_changed_.wait(lock, [&] {
      return stopping_ || next_position_ / batch_size < oldest_batch_ + std::ssize(ring_);
    });
    if (stopping_) return;
    const int64_t first = next_position_;
    const int64_t count = std::min(turn, batch_size - first % batch_size);
    next_position_ += count;
    Slot& slot = slot_of(first / batch_size);
    lock.unlock();

    std::exception_ptr error;
    try {
      for (int64_t position = first; position < first + count; ++position) {
        for (size_t i = 0; i < rows.size(); ++i) {
          rows[i] = static_cast<std::byte*>(slot.memory.data()) + offsets_[i] +
                    position % batch_size * row_bytes[i];
        }
        feed_->fill(key_, position, rows);
      }
    } catch (...) {
      error = std::current_exception();
    }

    lock.lock();
    if (!slot.error) slot.error = error;
    slot.unfilled -= count;
    if (slot.unfilled == 0) batch_filled_.notify_one();
  }
}

void Prefetcher::load(uint64_t key, int64_t batch, void* to, Stream& stream) {
  // Frees the last batch's slot, and keeps the host within two steps of the device.
  copied_.synchronize();
  if (threads_.empty() || key != key_ || batch != next_batch_) start(key, batch);

  Slot& slot = slot_of(batch);
  {
    std::unique_lock lock(mutex_);
    if (oldest_batch_ < batch) {
      slot_of(oldest_batch_++).unfilled = feed_->batch_size();
      work_changed_.notify_all();
    }
    const auto began = std::chrono::steady_clock::now();
    batch_filled_.wait(lock, [&] { return slot.unfilled == 0; });
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
    seconds_waited_ += waited.count();
    if (slot.error) std::rethrow_exception(slot.error);
    ++next_batch_;
  }

  const size_t bytes = offsets_.back();
  if (staging_.data() == nullptr) {
    stream.copy(to, slot.memory.data(), bytes);
    return;
  }
  copy_stream_.wait(consumed_);
  copy_stream_.copy(staging_.data(), slot.memory.data(), bytes);
  copied_.record(copy_stream_);
  stream.wait(copied_);
  stream.copy(to, staging_.data(), bytes);
  consumed_.record(stream);
}

}  // namespace cortado::data
