#include "data/images/picture.hpp"

#include <stb_easy_font.h>

#include <algorithm>
#include <cmath>

#include "data/images/resample.hpp"

namespace cortado::data {
namespace {

using Colour = std::array<uint8_t, 3>;

constexpr int kGap = 6, kLineHeight = 12;
constexpr Colour kInk = {0, 0, 0};

// Anything but printable ASCII becomes one question mark a character.
std::string drawable(std::string_view text) {
  std::string shown;
  for (const uint8_t byte : text) {
    if (byte < 0x80 || byte >= 0xc0)
      shown += byte >= ' ' && byte <= '~' ? static_cast<char>(byte) : '?';
  }
  return shown;
}

int64_t text_width(std::string text) { return stb_easy_font_width(text.data()); }

class Canvas {
 public:
  Canvas(int64_t height, int64_t width)
      : height_(height), width_(width), planes_(3 * height * width, '\xff') {}

  void blend(int64_t i, int64_t j, const Colour& colour, double share = 1) {
    if (i < 0 || j < 0 || i >= height_ || j >= width_) return;
    for (int c = 0; c < 3; ++c) {
      char& value = planes_[(c * height_ + i) * width_ + j];
      value = static_cast<char>(
          std::lround(std::lerp(static_cast<uint8_t>(value), colour[2 - c], share)));
    }
  }

  void paint(int64_t top, int64_t left, int64_t bottom, int64_t right, const Colour& colour) {
    for (int64_t i = top; i < bottom; ++i) {
      for (int64_t j = left; j < right; ++j) blend(i, j, colour);
    }
  }

  void paste(int64_t top, int64_t left, const Record& image) {
    const int64_t rows = image.sizes[1], columns = image.sizes[2];
    for (int64_t c = 0; c < 3; ++c) {
      for (int64_t i = 0; i < rows; ++i) {
        image.pixels.copy(&planes_[(c * height_ + top + i) * width_ + left], columns,
                          ((image.sizes[0] < 3 ? 0 : c) * rows + i) * columns);
      }
    }
  }

  // The font gives each stroke as the four corners of a box, and a corner as x, y and two more
  // words.
  void write(int64_t top, int64_t left, std::string text) {
    constexpr size_t kFloatsPerBox = 16, kMostBoxesPerLetter = 16;
    std::vector<float> corners((text.size() + 1) * kMostBoxesPerLetter * kFloatsPerBox);
    const int boxes = stb_easy_font_print(0, 0, text.data(), nullptr, corners.data(),
                                          static_cast<int>(corners.size() * sizeof(float)));
    for (int k = 0; k < boxes; ++k) {
      const float* box = &corners[k * kFloatsPerBox];
      paint(top + std::lround(box[1]), left + std::lround(box[0]), top + std::lround(box[9]),
            left + std::lround(box[8]), kInk);
    }
  }

  Record finish() {
    Record record{.sizes = {3, height_, width_}};
    record.own(std::move(planes_));
    return record;
  }

 private:
  int64_t height_, width_;
  std::string planes_;
};

// Removes from `text` what fits in this width: whole words, if there are any.
std::string take_line(std::string& text, int64_t width) {
  size_t count = 0;
  while (count < text.size() && text_width(text.substr(0, count + 1)) <= width) ++count;
  if (count < text.size() && text.rfind(' ', count) != std::string::npos)
    count = text.rfind(' ', count) + 1;
  std::string line = text.substr(0, count);
  text.erase(0, count);
  return line;
}

}  // namespace

// Hues a golden angle apart.
Colour class_colour(int label) {
  const double hue = 6 * std::fmod((label - 1) * 0.381966 + 1, 1.0);
  const auto part = [&](double peak) {
    const double distance = std::abs(std::remainder(hue - peak, 6));
    return static_cast<uint8_t>(label == 0 ? 0 : 255 * std::clamp(2 - distance, 0.1, 1.0));
  };
  return {part(0), part(2), part(4)};
}

Record thumbnail(const Record& image, int64_t side) {
  const int64_t height = image.sizes[1], width = image.sizes[2], longer = std::max(height, width);
  return resample(image, whole_view(height, width, std::max<int64_t>(1, height * side / longer),
                                    std::max<int64_t>(1, width * side / longer)));
}

Record overlaid(const Record& image, const Record& labels) {
  const int64_t height = image.sizes[1], width = image.sizes[2];
  const Record fitted =
      resample_nearest(labels, whole_view(labels.sizes[1], labels.sizes[2], height, width));
  const auto label_at = [&](int64_t i, int64_t j) {
    return static_cast<uint8_t>(fitted.pixels[std::clamp<int64_t>(i, 0, height - 1) * width +
                                              std::clamp<int64_t>(j, 0, width - 1)]);
  };
  Canvas canvas(height, width);
  canvas.paste(0, 0, image);
  for (int64_t i = 0; i < height; ++i) {
    for (int64_t j = 0; j < width; ++j) {
      const int label = label_at(i, j);
      if (label == kIgnoredLabel) {
        if ((i + j) % 6 == 0) canvas.blend(i, j, {255, 255, 255}, 0.7);
      } else if (label != 0) {
        const bool edge = label_at(i - 1, j) != label || label_at(i + 1, j) != label ||
                          label_at(i, j - 1) != label || label_at(i, j + 1) != label;
        canvas.blend(i, j, class_colour(label), edge ? 1 : 0.4);
      }
    }
  }
  return canvas.finish();
}

Record contact_sheet(const std::vector<Captioned>& cells, const std::vector<std::string>& legend) {
  constexpr int64_t kLeastWidth = 96;
  int64_t height = 0, width = kLeastWidth;
  for (const Captioned& cell : cells) {
    height = std::max(height, cell.picture.sizes[1]);
    width = std::max(width, cell.picture.sizes[2]);
  }
  const auto columns = std::max<int64_t>(1, std::lround(std::ceil(std::sqrt(cells.size()))));
  const auto rows_of = [&](int64_t count) { return (count + columns - 1) / columns; };
  const int64_t down = height + 2 * kLineHeight + kGap, across = width + kGap;
  const int64_t legend_top = kGap + rows_of(std::ssize(cells)) * down;
  Canvas canvas(legend_top + rows_of(std::ssize(legend)) * (kLineHeight + kGap),
                kGap + columns * across);
  for (int64_t k = 0; k < std::ssize(cells); ++k) {
    const int64_t top = kGap + k / columns * down, left = kGap + k % columns * across;
    canvas.paste(top, left, cells[k].picture);
    std::string rest = drawable(cells[k].caption);
    canvas.write(top + height + 3, left, take_line(rest, width));
    const std::string second = take_line(rest, width - text_width("..."));
    canvas.write(top + height + 3 + kLineHeight, left, rest.empty() ? second : second + "...");
  }
  for (int label = 0; label < std::ssize(legend); ++label) {
    const int64_t top = legend_top + label / columns * (kLineHeight + kGap),
                  left = kGap + label % columns * across;
    canvas.paint(top, left, top + kLineHeight, left + kLineHeight, class_colour(label));
    std::string name = drawable(legend[label]);
    canvas.write(top + 2, left + kLineHeight + kGap, take_line(name, width - kLineHeight - kGap));
  }
  return canvas.finish();
}

}  // namespace cortado::data
