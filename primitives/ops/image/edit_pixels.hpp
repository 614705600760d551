// What ImageEdit does to a pixel, for the CPU's engine and the GPU's alike. For each image an
// engine
//
//   1. if needs_histogram(), calls count_pixel() for every pixel of x;
//   2. if uses_table(), fills a table with table_entry() for every channel and value;
//   3. calls edit_pixel() for every pixel of y.
#pragma once

#include <cmath>

#include "cortado/image_edit.hpp"
#include "plan/engine.hpp"
#include "runtime/numeric.hpp"

namespace cortado::image_edit {

constexpr int kMostChannels = 4, kValues = 256;
constexpr int kTableSize = kMostChannels * kValues;

template <class T>
CORTADO_HOST_DEVICE T clamped(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

// One image of x or y.
template <class Byte>
struct Image {
  Byte* data;
  int64_t channel_stride, row_stride, column_stride;
  int height, width;

  CORTADO_HOST_DEVICE Byte& at(int c, int i, int j) const {
    return data[c * channel_stride + i * row_stride + j * column_stride];
  }
  CORTADO_HOST_DEVICE int read(int c, int i, int j) const {
    return i >= 0 && i < height && j >= 0 && j < width ? at(c, i, j) : 0;
  }
};
using Source = Image<const uint8_t>;

struct Sample {
  Edit edit;
  Source x, next;
  Image<uint8_t> y;
  const float* fill;
  int channels;
  bool rgb, masks;
};

// The whole batch.
struct Job {
  Job(const ImageEdit& p, const Arguments& args)
      : first{.x = image_of<const uint8_t>(p.x, args),
              .y = image_of<uint8_t>(p.y, args),
              .fill = args.data<const float>(p.fill),
              .channels = static_cast<int>(p.x.sizes[1]),
              .rgb = p.rgb,
              .masks = p.masks},
        edits(args.data<const int32_t>(p.edits)),
        indices(args.data<const int32_t>(p.indices)),
        images(p.x.sizes[0]),
        samples(p.y.sizes[0]),
        x_stride(p.x.strides[0]),
        y_stride(p.y.strides[0]),
        edit_stride(p.edits.strides[0]) {}

  CORTADO_HOST_DEVICE Sample sample(int64_t n) const {
    Sample s = first;
    const int32_t* words = edits + n * edit_stride;
    s.edit.kind = words[0];
    for (int k = 1; k < Edit::kWords; ++k) s.edit.v[k - 1] = words[k];
    if (s.masks && s.edit.kind != Edit::warp && s.edit.kind != Edit::mix) s.edit.kind = Edit::copy;
    s.next = s.x;
    s.x.data += image(n) * x_stride;
    s.next.data += image(n + 1 < samples ? n + 1 : 0) * x_stride;
    s.y.data += n * y_stride;
    return s;
  }

  Sample first;
  const int32_t *edits, *indices;
  int64_t images, samples, x_stride, y_stride, edit_stride;

 private:
  template <class Byte>
  static Image<Byte> image_of(const Tensor& t, const Arguments& args) {
    return {args.data<Byte>(t),
            t.strides[1],
            t.strides[2],
            t.strides[3],
            static_cast<int>(t.sizes[2]),
            static_cast<int>(t.sizes[3])};
  }
  CORTADO_HOST_DEVICE int64_t image(int64_t n) const {
    return indices == nullptr ? n : clamped<int64_t>(indices[n], 0, images - 1);
  }
};

CORTADO_HOST_DEVICE bool needs_histogram(const Edit& edit) {
  return edit.kind == Edit::contrast || edit.kind == Edit::autocontrast ||
         edit.kind == Edit::equalize;
}

CORTADO_HOST_DEVICE bool uses_table(const Edit& edit) {
  return needs_histogram(edit) || edit.kind == Edit::brightness || edit.kind == Edit::posterize ||
         edit.kind == Edit::solarize;
}

// BT.601's luma, or the first channel of an image that has not three.
CORTADO_HOST_DEVICE int grey_at(const Sample& s, int i, int j) {
  if (s.channels != 3) return s.x.read(0, i, j);
  const int red = s.x.read(s.rgb ? 0 : 2, i, j), blue = s.x.read(s.rgb ? 2 : 0, i, j);
  return (19595 * red + 38470 * s.x.read(1, i, j) + 7471 * blue + Edit::kOne / 2) >> 16;
}

// Calls count(bin) for the pixel's bins in a histogram of kTableSize. Contrast counts only greys.
template <class Count>
CORTADO_HOST_DEVICE void count_pixel(const Sample& s, int i, int j, const Count& count) {
  if (s.edit.kind == Edit::contrast) return count(grey_at(s, i, j));
  for (int c = 0; c < s.channels; ++c) count(c * kValues + s.x.at(c, i, j));
}

CORTADO_HOST_DEVICE int stretched(int base, int value, int32_t factor) {
  return clamped((base * Edit::kOne + clamped(factor, 0, 64 * Edit::kOne) * (value - base)) >> 16,
                 0, 255);
}

CORTADO_HOST_DEVICE int table_entry(const Sample& s, const uint32_t* histogram, int c, int value) {
  const int32_t amount = s.edit.v[0];
  if (s.edit.kind == Edit::brightness) return stretched(0, value, amount);
  if (s.edit.kind == Edit::posterize) return value & (0xff00 >> clamped(amount, 0, 8));
  if (s.edit.kind == Edit::solarize) return value >= amount ? 255 - value : value;

  const uint32_t* counts = histogram + (s.edit.kind == Edit::contrast ? 0 : c * kValues);
  const int64_t pixels = int64_t{s.x.height} * s.x.width;
  int64_t sum = 0, below = 0;
  int lowest = kValues, highest = 0;
  for (int other = 0; other < kValues; ++other) {
    if (counts[other] == 0) continue;
    sum += int64_t{counts[other]} * other;
    if (other < value) below += counts[other];
    if (other < lowest) lowest = other;
    highest = other;
  }
  if (s.edit.kind == Edit::contrast)
    return stretched(static_cast<int>((2 * sum + pixels) / (2 * pixels)), value, amount);
  if (s.edit.kind == Edit::autocontrast)
    return highest == lowest ? value : clamped((value - lowest) * 255 / (highest - lowest), 0, 255);
  const int64_t step = (pixels - counts[highest]) / 255;
  return step == 0 ? value : static_cast<int>(clamped<int64_t>((step / 2 + below) / step, 0, 255));
}

// A row or column of x; or if it lies outside and is not reflected, one just outside.
CORTADO_HOST_DEVICE int placed(int64_t at, int size, bool reflect) {
  if (at >= 0 && at < size) return static_cast<int>(at);
  if (!reflect) return -1;
  if (size == 1) return 0;
  const int64_t period = 2 * (size - 1), away = at < 0 ? -at : at;
  const int64_t phase = away < period ? away : away % period;  // a GPU divides slowly
  return static_cast<int>(phase < size ? phase : period - phase);
}

CORTADO_HOST_DEVICE void warp_pixel(const Sample& s, int i, int j) {
  constexpr int kBits = 11,
                kWhole = 1 << kBits;  // of a weight: the sum of four products fits an int
  const int32_t* v = s.edit.v;
  const int64_t to_nearest = s.masks ? Edit::kOne / 2 : 0;
  const int64_t column = int64_t{v[0]} * j + int64_t{v[1]} * i + v[2] + to_nearest;
  const int64_t row = int64_t{v[3]} * j + int64_t{v[4]} * i + v[5] + to_nearest;
  const bool reflect = v[6] != 0 && !s.masks;
  const int top = placed(row >> 16, s.x.height, reflect),
            left = placed(column >> 16, s.x.width, reflect);
  const int down = static_cast<int>(row & 0xffff) >> (16 - kBits);
  const int across = static_cast<int>(column & 0xffff) >> (16 - kBits);
  if (s.masks || (down == 0 && across == 0)) {
    // A store would make the next read wait, for all that the compiler knows of x and y.
    int values[kMostChannels];
    for (int c = 0; c < kMostChannels; ++c) values[c] = c < s.channels ? s.x.read(c, top, left) : 0;
    for (int c = 0; c < kMostChannels; ++c) {
      if (c < s.channels) s.y.at(c, i, j) = static_cast<uint8_t>(values[c]);
    }
    return;
  }
  const int bottom = placed((row >> 16) + 1, s.x.height, reflect);
  const int right = placed((column >> 16) + 1, s.x.width, reflect);
  for (int c = 0; c < s.channels; ++c) {
    const int upper = (kWhole - across) * s.x.read(c, top, left) + across * s.x.read(c, top, right);
    const int lower =
        (kWhole - across) * s.x.read(c, bottom, left) + across * s.x.read(c, bottom, right);
    const int sum = (kWhole - down) * upper + down * lower;
    s.y.at(c, i, j) = static_cast<uint8_t>((sum + kWhole * kWhole / 2) >> (2 * kBits));
  }
}

// The pixel weighs 5, and its eight neighbours 1. The image's outer pixels stay as they are.
CORTADO_HOST_DEVICE int smoothed(const Source& x, int c, int i, int j) {
  if (i < 1 || j < 1 || i >= x.height - 1 || j >= x.width - 1) return x.read(c, i, j);
  int sum = 4 * x.at(c, i, j);
  for (int k = 0; k < 9; ++k) sum += x.at(c, i + k / 3 - 1, j + k % 3 - 1);
  return (sum + 6) / 13;
}

CORTADO_HOST_DEVICE void edit_pixel(const Sample& s, const uint8_t* table, int i, int j) {
  const int32_t kind = s.edit.kind, *v = s.edit.v;
  if (kind == Edit::warp) return warp_pixel(s, i, j);
  const bool in_box = i >= v[0] && j >= v[1] && i < v[2] && j < v[3];
  const int grey = kind == Edit::saturation ? grey_at(s, i, j) : 0;
  for (int c = 0; c < s.channels; ++c) {
    int value = s.x.read(c, i, j);
    if (uses_table(s.edit)) {
      value = table[c * kValues + value];
    } else if (kind == Edit::saturation && s.channels == 3) {
      value = stretched(grey, value, v[0]);
    } else if (kind == Edit::sharpness) {
      value = stretched(smoothed(s.x, c, i, j), value, v[0]);
    } else if (kind == Edit::erase && in_box) {
      const float fill = s.fill == nullptr ? 0 : s.fill[c];
      value = fill > 0 ? static_cast<int>(roundf(clamped(fill, 0.0F, 255.0F))) : 0;
    } else if (kind == Edit::mix && in_box) {
      const int share =
          s.masks ? (v[4] > Edit::kOne / 2) * Edit::kOne : clamped(v[4], 0, +Edit::kOne);
      value += (share * (s.next.read(c, i, j) - value) + Edit::kOne / 2) >> 16;
    }
    s.y.at(c, i, j) = static_cast<uint8_t>(value);
  }
}

Offer cpu_edit(const ImageEdit& problem, const Device& device);
Offer general_edit(const ImageEdit& problem, const Device& device);

}  // namespace cortado::image_edit
