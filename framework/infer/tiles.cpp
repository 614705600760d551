#include "framework/infer/tiles.hpp"

#include <algorithm>
#include <cmath>

#include "data/images/bitmap.hpp"
#include "data/images/images.hpp"
#include "data/images/resample.hpp"
#include "data/parallel.hpp"

namespace cortado::framework {
namespace {

// Neighbours overlap by a quarter or more, and part in the middle of that.
std::vector<Tiles::Span> spans_along(int64_t size, int64_t scaled, int64_t tile) {
  const int64_t stride = std::max<int64_t>(tile * 3 / 4, 1),
                gaps = (scaled - tile + stride - 1) / stride;
  std::vector<Tiles::Span> spans = {{0, 0, size}};
  for (int64_t i = 1; i <= gaps; ++i) {
    const int64_t start = i * (scaled - tile) / gaps;
    spans.back().end = (spans.back().start + tile + start) * size / (2 * scaled);
    spans.push_back({start, spans.back().end, size});
  }
  return spans;
}

// The two places of a map that a pixel lies between, and the second one's weight.
struct Between {
  int64_t first, second;
  float weight;
};

}  // namespace

class Tiles::Reader : public data::Dataset {
 public:
  Reader(Tiles& tiles, const data::Decoding& decoding, bool bicubic)
      : tiles_(tiles), decoding_(decoding), bicubic_(bicubic) {}

  int64_t size() const override { return std::ssize(tiles_.tiles_); }
  std::string describe(int64_t index) const override {
    return tiles_.images_.file(tiles_.tiles_[index].image);
  }
  data::Record read(int64_t index) const override {
    return tiles_.read(tiles_.tiles_[index], decoding_, bicubic_);
  }
  // A tile is a view already.
  data::Record read_view(int64_t index, const data::Framing& /*framing*/) const override {
    return read(index);
  }

 private:
  Tiles& tiles_;
  const data::Decoding decoding_;
  const bool bicubic_;
};

std::unique_ptr<data::Dataset> Tiles::open(const data::Decoding& decoding,
                                           const proto::TransformationParameter& transform) {
  const int64_t crop = transform.crop_size();
  const int64_t shorter = transform.resize() > 0     ? transform.resize()
                          : transform.min_area() > 0 ? crop
                                                     : 0;
  photos_ = std::deque<Photo>(images_.size());
  data::for_each_index(images_.size(), [&](int64_t i) {
    images_.attempt(i, [&, &photo = photos_[i]](const std::string& bytes) {
      photo.size = data::image_size(bytes);
      photo.scaled = decoding.height > 0 ? Dims{decoding.height, decoding.width} : photo.size;
      const int64_t least = std::ranges::min(photo.scaled);
      for (int64_t& side : photo.scaled)
        side = std::max(shorter > 0 ? side * shorter / least : side, crop);
      data::require_image_size(photo.scaled[0], photo.scaled[1]);
    });
  });
  int64_t good = 0;
  while (good < images_.size() && images_.fault(good)) ++good;
  if (good == images_.size()) images_.refuse_all();
  tile_size_ = crop > 0 ? Dims{crop, crop} : photos_[good].scaled;
  tiles_.clear();
  for (int64_t i = 0; i < images_.size(); ++i) {
    Photo& photo = photos_[i];
    if (images_.fault(i)) photo.size = {1, 1};
    if (images_.fault(i) || crop == 0) photo.scaled = tile_size_;
    for (const Span& rows : spans_along(photo.size[0], photo.scaled[0], tile_size_[0])) {
      for (const Span& columns : spans_along(photo.size[1], photo.scaled[1], tile_size_[1])) {
        tiles_.push_back({i, rows, columns});
        ++photo.tiles;
      }
    }
  }
  return std::make_unique<Reader>(
      *this, decoding, transform.interpolation() == proto::TransformationParameter::BICUBIC);
}

data::Record Tiles::read(const Tile& tile, const data::Decoding& decoding, bool bicubic) {
  Photo& photo = photos_[tile.image];
  const data::Framing whole = [&](int64_t height, int64_t width) {
    data::View view = data::whole_view(height, width, photo.scaled[0], photo.scaled[1]);
    view.bicubic = bicubic;
    return view;
  };
  const std::lock_guard lock(photo.mutex);
  if (photo.unread == 0) {
    images_.attempt(tile.image, [&](const std::string& bytes) {
      photo.pixels = data::decode_image(bytes, decoding, whole);
    });
    photo.unread = photo.tiles;
  }
  data::Record record{.sizes = {decoding.channels, tile_size_[0], tile_size_[1]}};
  std::string planes;
  for (int64_t row = 0; row < decoding.channels * tile_size_[0] && !photo.pixels.sizes.empty();
       ++row) {
    const int64_t from =
        row / tile_size_[0] * photo.scaled[0] + tile.rows.start + row % tile_size_[0];
    planes +=
        photo.pixels.pixels.substr(from * photo.scaled[1] + tile.columns.start, tile_size_[1]);
  }
  planes.resize(product(record.sizes));
  record.own(std::move(planes));
  if (--photo.unread == 0) photo.pixels = {};
  return record;
}

void Tiles::paint(const Tile& tile, const Dims& sizes, std::span<const float> probabilities,
                  std::vector<uint8_t>& mask) const {
  const Photo& photo = photos_[tile.image];
  const auto between = [&](int axis, const Span& span, int64_t pixel) {
    const double in_tile = (pixel + 0.5) * photo.scaled[axis] / photo.size[axis] - span.start;
    const int64_t last = sizes[axis + 1] - 1;
    const double place = std::clamp<double>(in_tile * (last + 1) / tile_size_[axis] - 0.5, 0, last);
    const auto first = static_cast<int64_t>(place);
    return Between{first, std::min(first + 1, last), static_cast<float>(place - first)};
  };
  std::vector<Between> columns;
  for (int64_t x = tile.columns.first; x < tile.columns.end; ++x)
    columns.push_back(between(1, tile.columns, x));
  std::vector<float> line(sizes[2]), highest;
  for (int64_t y = tile.rows.first; y < tile.rows.end; ++y) {
    const Between rows = between(0, tile.rows, y);
    uint8_t* labels = mask.data() + y * photo.size[1] + tile.columns.first;
    highest.assign(columns.size(), -1);
    for (int64_t label = 0; label < sizes[0]; ++label) {
      const float* above = &probabilities[(label * sizes[1] + rows.first) * sizes[2]];
      const float* below = &probabilities[(label * sizes[1] + rows.second) * sizes[2]];
      for (int64_t x = 0; x < sizes[2]; ++x)
        line[x] = above[x] + rows.weight * (below[x] - above[x]);
      for (size_t x = 0; x < columns.size(); ++x) {
        const auto [left, right, weight] = columns[x];
        const float value = line[left] + weight * (line[right] - line[left]);
        if (value > highest[x])
          std::tie(highest[x], labels[x]) = std::pair(value, static_cast<uint8_t>(label));
      }
    }
  }
}

}  // namespace cortado::framework
