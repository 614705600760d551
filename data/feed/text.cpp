// Text as runs of bytes, for models that predict the next one.
#include <algorithm>

#include "cortado/require.hpp"
#include "data/feed/sequences.hpp"
#include "data/files.hpp"
#include "data/random.hpp"

namespace cortado::data {
namespace {

class TextFeed : public Feed {
 public:
  TextFeed(std::string path, const TextSampling& sampling)
      : path_(std::move(path)), text_(read_file(path_)), sampling_(sampling) {
    const int64_t size = std::ssize(text_);
    const int64_t cut = size - static_cast<int64_t>(static_cast<double>(size) * sampling.held_out);
    first_ = sampling.training || sampling.held_out == 0 ? 0 : cut;
    size_ = (sampling.training ? cut : size) - first_;
    require(size_ > sampling.length,
            "{} has {} bytes for {}, but a run and the byte after it take {}; use a longer text, "
            "or change length or held_out",
            path_, size_, sampling.training ? "training" : "testing", sampling.length + 1);
    for (int i = 0; i < 2; ++i) {
      fields_.push_back(Tensor::packed(DataType::f32, {sampling.batch, sampling.length}));
    }
  }

  int64_t epoch_size() const override { return (size_ - 1) / sampling_.length; }
  void fill(uint64_t key, int64_t position, const std::vector<std::byte*>& rows) const override {
    const auto* run = reinterpret_cast<const uint8_t*>(text_.data()) + start(key, position);
    for (int i = 0; i < 2; ++i) {
      std::copy_n(run + i, sampling_.length, reinterpret_cast<float*>(rows[i]));
    }
  }
  std::string describe(uint64_t key, int64_t position) const override {
    return fmt::format("the run at byte {} of {}", start(key, position), path_);
  }

 private:
  int64_t start(uint64_t key, int64_t position) const {
    if (!sampling_.training) return first_ + position % epoch_size() * sampling_.length;
    return static_cast<int64_t>(mix(key, position) % (size_ - sampling_.length));
  }

  std::string path_, text_;
  TextSampling sampling_;
  int64_t first_ = 0, size_ = 0;  // of the part that is read
};

}  // namespace

std::unique_ptr<Feed> text_feed(const std::string& path, const TextSampling& sampling) {
  require(sampling.batch > 0 && sampling.length > 0, "give a batch_size and a length above 0");
  require(sampling.held_out >= 0 && sampling.held_out < 1,
          "held_out is {}; it must be from 0 to below 1", sampling.held_out);
  return std::make_unique<TextFeed>(path, sampling);
}

}  // namespace cortado::data
