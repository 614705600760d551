#include "data/feed/scaler.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cortado/background.hpp"
#include "cortado/require.hpp"
#include "data/images/bitmap.hpp"
#include "data/images/plain_jpeg.hpp"
#include "data/images/resample.hpp"

namespace cortado::data {
namespace {

int64_t rounded_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

size_t own_bytes(const Dims& sizes) {
  // An image of ImageNet's has about four times its view's bytes. The margin is for the padding of
  // a JPEG's planes.
  constexpr int64_t kUsualViews = 4, kMostUsualBytes = 80 << 20, kMargin = 2 << 20;
  const int64_t largest = std::max(kMostUnscaledBytes, product(sizes) / sizes[0]) + kMargin;
  return rounded_up(std::max(largest, std::min(kUsualViews * product(sizes), kMostUsualBytes)),
                    kMemoryAlignment);
}

void set_view(Cutting::Plane& plane, const View& view) {
  const auto fixed = [](double value) { return std::lround(value * Cutting::kOne); };
  plane.top = fixed(view.top);
  plane.left = fixed(view.left);
  plane.row_step = std::max(fixed(view.height / view.rows), 1L);
  plane.column_step = std::max(fixed(view.width / view.columns), 1L);
}

// The pixels along an axis that the view's filter reads.
struct Reach {
  int64_t first, count;

  Reach(double start, double length, int64_t outputs, int64_t size, bool bicubic) {
    const double margin = (bicubic ? 2 : 1) * std::max(length / outputs, 1.0);
    first = std::clamp<int64_t>(static_cast<int64_t>(start - margin), 0, size - 1);
    count = std::clamp<int64_t>(static_cast<int64_t>(start + length + margin) + 1 - first, 1,
                                size - first);
  }
};

// Copies the part of the image that its view needs to memory[at] and on, and moves `at` past it.
// Gives nothing if that would pass `end`.
std::optional<Cutting> place_pixels(const Record& record, std::byte* memory, int64_t& at,
                                    int64_t end) {
  const Unscaled& image = *record.unscaled;
  const int64_t channels = image.sizes[0], height = image.sizes[1], width = image.sizes[2];
  View view = image.view;
  const Reach rows(view.top, view.height, view.rows, height, view.bicubic);
  const Reach columns(view.left, view.width, view.columns, width, view.bicubic);
  if (at + channels * rows.count * columns.count > end) return std::nullopt;
  view.top -= rows.first;
  view.left -= columns.first;

  const bool interleaved = image.form == Unscaled::interleaved;
  const int64_t pixel_bytes = interleaved ? channels : 1, row_bytes = columns.count * pixel_bytes;
  Cutting cutting{.bicubic = view.bicubic};
  for (int64_t c = 0; c < channels; ++c) {
    const int64_t stored = interleaved != image.swap_red_blue ? channels - 1 - c : c;
    Cutting::Plane& plane = cutting.planes[c];
    plane.start = at + stored * (interleaved ? 1 : rows.count * row_bytes);
    plane.row_stride = row_bytes;
    plane.column_stride = pixel_bytes;
    plane.height = rows.count;
    plane.width = columns.count;
    set_view(plane, view);
  }
  for (int64_t c = 0; c < channels / pixel_bytes; ++c) {
    for (int64_t i = 0; i < rows.count; ++i, at += row_bytes) {
      const int64_t from = ((c * height + rows.first + i) * width + columns.first) * pixel_bytes;
      std::memcpy(memory + at, record.pixels.data() + from, row_bytes);
    }
  }
  return cutting;
}

// One axis of a JPEG's plane, which has a sample for each `spacing` of the image's pixels.
struct StoredAxis {
  int64_t pixels, spacing, stride;
  bool reversed;

  int64_t samples() const { return (pixels + spacing - 1) / spacing; }
  int64_t start() const { return reversed ? (samples() - 1) * stride : 0; }
  // A last sample that reaches past the image comes first once the axis is reversed.
  double place_of(double pixel) const {
    return (pixel + (reversed ? samples() * spacing - pixels : 0)) / spacing;
  }
};

Cutting::Plane upright_plane(int64_t start, StoredAxis down, StoredAxis across, bool transposed,
                             View view) {
  if (transposed) std::swap(down, across);
  Cutting::Plane plane;
  plane.start = start + down.start() + across.start();
  plane.row_stride = down.reversed ? -down.stride : down.stride;
  plane.column_stride = across.reversed ? -across.stride : across.stride;
  plane.height = down.samples();
  plane.width = across.samples();
  set_view(plane, {down.place_of(view.top), across.place_of(view.left), view.height / down.spacing,
                   view.width / across.spacing, view.rows, view.columns});
  return plane;
}

// Finds room for the decoded planes before memory[end], and moves `end` to their start. Gives
// nothing if that would pass `at`.
std::optional<Cutting> place_jpeg(const Record& record, uint8_t* memory, int64_t at, int64_t& end,
                                  JpegDecoder::Image& jpeg) {
  constexpr int64_t kRowAlignment = 64, kUnitRows = 16;
  const Unscaled& image = *record.unscaled;
  const Turn turn(image.orientation);
  Cutting cutting{.bicubic = image.view.bicubic};
  jpeg.file = record.pixels;
  jpeg.header = *image.header;
  for (int64_t c = 0; c < image.sizes[0]; ++c) {
    const StoredAxis across{image.sizes[2], c > 0 ? jpeg.header.chroma_columns : 1, 1,
                            turn.flip_columns};
    const int64_t pitch = rounded_up(across.samples(), kRowAlignment);
    const StoredAxis down{image.sizes[1], c > 0 ? jpeg.header.chroma_rows : 1, pitch,
                          turn.flip_rows};
    end -= rounded_up(down.samples(), kUnitRows) * pitch;
    if (end < at) return std::nullopt;
    jpeg.planes[c] = memory + end;
    jpeg.pitches[c] = pitch;
    cutting.planes[c] = upright_plane(end, down, across, turn.transposed, image.view);
  }
  if (image.sizes[0] == 1) {
    cutting.planes[1] = cutting.planes[2] = cutting.planes[0];
  } else {
    cutting.colours = image.swap_red_blue ? Cutting::ycc_to_rgb : Cutting::ycc_to_bgr;
  }
  return cutting;
}

}  // namespace

Scaler::Scaler(const Device& device, const Dims& sizes, std::unique_ptr<JpegDecoder> decoder)
    : sizes_(sizes),
      decoder_(std::move(decoder)),
      pinned_(Buffer::pinned(device, own_bytes(sizes))),
      memory_(device, pinned_.size()),
      stream_(urgent_stream(device)),
      finished_(device) {}

size_t Scaler::device_bytes(const Dims& sizes) { return own_bytes(sizes) + JpegDecoder::kOwnBytes; }

bool Scaler::accepts(Record& image) const {
  if (image.unscaled->form != Unscaled::jpeg) return true;
  const JpegHeader& header = *image.unscaled->header;
  if (!decoder_->suits(header)) return false;
  if (decoder_->declines_damage()) return true;
  image.pixels = image.pixels.substr(0, sound_length(image.pixels, header));
  return !image.pixels.empty();
}

void Scaler::scale(std::span<Record> images, std::byte* to,
                   const std::function<Record(size_t)>& decoded) {
  const int64_t view_bytes = product(sizes_) / sizes_[0];
  std::vector<size_t> declined;
  for (size_t first = 0; first < images.size();) {
    const size_t done = run_round(images.subspan(first), to + first * view_bytes, declined);
    // Declined files are rare, so the round is simply repeated.
    for (const size_t i : declined) images[first + i] = decoded(first + i);
    if (declined.empty()) first += done;
  }
}

size_t Scaler::run_round(std::span<const Record> images, std::byte* to,
                         std::vector<size_t>& declined) {
  auto* const host = static_cast<std::byte*>(pinned_.data());
  auto* const device = static_cast<uint8_t*>(memory_.data());
  const auto bytes = static_cast<int64_t>(memory_.size());
  int64_t at = sizes_[0] * sizeof(Cutting), end = bytes;
  std::vector<JpegDecoder::Image> jpegs;
  std::vector<size_t> places;  // of those among the images
  size_t count = 0, file_bytes = 0;
  for (; count < images.size(); ++count) {
    const Record& image = images[count];
    const bool encoded = image.unscaled->form == Unscaled::jpeg;
    if (encoded) file_bytes += image.pixels.size();
    if (file_bytes > JpegDecoder::kMostBytes) break;
    JpegDecoder::Image jpeg;
    const std::optional<Cutting> cutting =
        encoded ? place_jpeg(image, device, at, end, jpeg) : place_pixels(image, host, at, end);
    if (!cutting) break;
    if (encoded) {
      jpegs.push_back(jpeg);
      places.push_back(count);
    }
    std::memcpy(host + count * sizeof(Cutting), &*cutting, sizeof(Cutting));
  }
  require(count > 0, "an image of {} is too large for the device to scale",
          to_string(images[0].unscaled->sizes));
  if (!jpegs.empty()) decoder_->decode(jpegs, stream_);

  stream_.copy(device, host, at);
  if (!plans_.contains(count)) {
    const auto n = static_cast<int64_t>(count);
    ImageScale problem{.x = Tensor::packed(DataType::u8, {bytes}),
                       .y = Tensor::packed(DataType::u8, {n, sizes_[1], sizes_[2], sizes_[3]}),
                       .cuttings = Tensor::packed(DataType::i32, {n, Cutting::kWords})};
    problem.y.buffer_alignment = 1;
    plans_.emplace(count, Plan(problem, stream_.device()));
  }
  const Plan& plan = plans_.at(count);
  const ImageScale& problem = *plan.problem().as<ImageScale>();
  plan.run({{problem.x, device}, {problem.y, to}, {problem.cuttings, device}}, nullptr, stream_);
  finished_.record(stream_);
  sleep_until(finished_);
  declined.clear();
  for (size_t i = 0; i < jpegs.size(); ++i) {
    if (decoder_->declined(i)) declined.push_back(places[i]);
  }
  return count;
}

}  // namespace cortado::data
