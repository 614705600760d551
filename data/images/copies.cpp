#include "data/images/copies.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/images/images.hpp"
#include "data/images/resample.hpp"

namespace cortado::data {
namespace {

// A copy's bytes are three sizes, and then its pixels.
constexpr size_t kSizesBytes = 3 * sizeof(int64_t);

CopyStore::Bytes packed_copy(const Dims& sizes, std::string_view pixels) {
  std::string bytes;
  bytes.reserve(kSizesBytes + pixels.size());
  bytes.append(reinterpret_cast<const char*>(sizes.data()), kSizesBytes).append(pixels);
  return CopyStore::own(std::move(bytes));
}

Record unpacked_copy(const CopyStore::Bytes& bytes) {
  Record record{.sizes = Dims(3), .pixels = bytes->substr(kSizesBytes), .storage = bytes};
  std::memcpy(record.sizes.data(), bytes->data(), kSizesBytes);
  return record;
}

Record decode_file(const PictureRequest& request, const Framing& framing) {
  const std::string bytes = read_file(request.path);
  return within(request.path, [&] {
    return (request.mask ? decode_mask : decode_image)(bytes, request.decoding, framing);
  });
}

// Planes become the interleaved pixels that resample() is fastest on.
std::string interleaved(const Record& image) {
  const int64_t channels = image.sizes[0], area = image.sizes[1] * image.sizes[2];
  std::string pixels(channels * area, '\0');
  for (int64_t c = 0; c < channels; ++c) {
    const char* from = image.pixels.data() + (channels - 1 - c) * area;
    char* to = pixels.data() + c;
    for (int64_t i = 0; i < area; ++i) to[i * channels] = from[i];
  }
  return pixels;
}

// Each pixel is the mean of four, as when a JPEG is decoded at half its size.
Record halved(const Record& image) {
  const int64_t width = image.sizes[2];
  Record half{.sizes = {image.sizes[0], image.sizes[1] / 2, width / 2}};
  std::string pixels(product(half.sizes), '\0');
  for (int64_t row = 0; row < half.sizes[0] * half.sizes[1]; ++row) {
    const auto* from = reinterpret_cast<const uint8_t*>(image.pixels.data()) + 2 * row * width;
    char* to = &pixels[row * width / 2];
    for (int64_t j = 0; j < width / 2; ++j) {
      to[j] = static_cast<char>(
          (from[2 * j] + from[2 * j + 1] + from[width + 2 * j] + from[width + 2 * j + 1] + 2) / 4);
    }
  }
  half.own(std::move(pixels));
  return half;
}

// The same region, in a copy of these sizes.
View view_in(View view, const Dims& photo, const Dims& copy) {
  const double down = static_cast<double>(copy[0]) / photo[0],
               across = static_cast<double>(copy[1]) / photo[1];
  view.top *= down;
  view.height *= down;
  view.left *= across;
  view.width *= across;
  return view;
}

}  // namespace

std::vector<Dims> Copies::levels_for(int64_t height, int64_t width, bool mask) const {
  constexpr int64_t kFewestPixels = int64_t{1} << 20, kSmallestPart = 8;
  const int64_t shorter = std::min(height, width);
  Dims sizes = {height * views_.resize / shorter, width * views_.resize / shorter};
  if (views_.min_area > 0) {
    // The shorter side of the smallest region at 3:4, or of the whole if that is less.
    const double least =
        std::min<double>(std::sqrt(0.75 * views_.min_area * height * width), shorter);
    const auto side = [&](int64_t size) {
      const double scale = std::min(1.0, views_.crop / least);
      return kSmallestPart * static_cast<int64_t>(std::ceil(size * scale / kSmallestPart));
    };
    sizes = {side(height), side(width)};
  }
  if (height * width < std::max(kFewestPixels, 2 * product(sizes))) return {};
  std::vector<Dims> levels = {sizes};
  for (int64_t part = 2; part <= kSmallestPart && views_.min_area > 0 && !mask; part *= 2) {
    if (std::min(sizes[0], sizes[1]) / part >= views_.crop)
      levels.push_back({sizes[0] / part, sizes[1] / part});
  }
  return levels;
}

Record Copies::read(const PictureRequest& request) {
  const Decoding& decoding = request.decoding;
  const bool stretched = decoding.height > 0 && decoding.width > 0;
  struct stat file = {};
  if ((!stretched && !request.framing) || stat(request.path.c_str(), &file) != 0)
    return decode_file(request, request.framing);
  const std::string size =
      stretched ? fmt::format("{}x{} {}", decoding.height, decoding.width, decoding.antialias)
                : fmt::format("{} {} {} {} {}", views_.crop, views_.resize, views_.min_area,
                              views_.random, views_.bicubic);
  const CopyStore::Key key{
      fmt::format("{} {} {} {}", std::filesystem::absolute(request.path).string(), request.mask,
                  decoding.channels, size),
      fmt::format("{} {} {}.{} {}.{}", file.st_size, file.st_ino, file.st_mtim.tv_sec,
                  file.st_mtim.tv_nsec, file.st_ctim.tv_sec, file.st_ctim.tv_nsec)};
  return stretched || !views_.random ? read_fixed(request, key) : read_random(request, key);
}

// A photo that is stretched to a size is framed only afterwards.
Record Copies::read_fixed(const PictureRequest& request, const CopyStore::Key& key) {
  const bool frames_later = request.decoding.height > 0 && request.framing;
  CopyStore::Bytes bytes = store_.find(key);
  if (!bytes) {
    const Record decoded = decode_file(request, frames_later ? Framing() : request.framing);
    store_.keep(key, bytes = packed_copy(decoded.sizes, decoded.pixels));
  }
  Record copy = unpacked_copy(bytes);
  if (!frames_later) return copy;
  const View view = request.framing(copy.sizes[1], copy.sizes[2]);
  return request.mask ? resample_nearest(copy, view) : resample(copy, view);
}

// The photo's own size is kept under `key`, and each level beside it.
Record Copies::read_random(const PictureRequest& request, const CopyStore::Key& key) {
  const auto key_of = [&](size_t level) {
    return CopyStore::Key{fmt::format("{} {}", key.name, level), key.stamp};
  };
  Dims photo;
  std::vector<Dims> levels;
  View view;
  size_t level = 0;
  // Takes the smallest level that the view need not be enlarged from.
  const auto choose = [&](int64_t height, int64_t width) {
    photo = {height, width};
    levels = levels_for(height, width, request.mask);
    view = request.framing(height, width);
    for (level = 0; level + 1 < levels.size(); ++level) {
      const View smaller = view_in(view, photo, levels[level + 1]);
      if (smaller.height < view.rows || smaller.width < view.columns) break;
    }
    return levels.empty() ? view : whole_view(height, width, levels[0][0], levels[0][1]);
  };

  CopyStore::Bytes bytes;
  if (const CopyStore::Bytes known = store_.find(key)) {
    const Dims sizes = unpacked_copy(known).sizes;
    choose(sizes[1], sizes[2]);
    bytes = store_.find(key_of(level));
  }
  if (!bytes) {
    Record image = decode_file(request, choose);
    if (levels.empty()) return image;
    store_.keep(key, packed_copy({0, photo[0], photo[1]}, ""));
    for (size_t i = 0; i < levels.size(); ++i) {
      if (i > 0) image = halved(image);
      const CopyStore::Bytes made = packed_copy(image.sizes, interleaved(image));
      store_.keep(key_of(i), made);
      if (i == level) bytes = made;
    }
  }

  const Record copy = unpacked_copy(bytes);
  view = view_in(view, photo, levels[level]);
  return request.mask ? resample_nearest(copy, view) : resample(copy, view, Unscaled::interleaved);
}

bool may_be_large(const std::string& path) {
  constexpr off_t kFewestBytes = 256 << 10;
  struct stat file = {};
  return stat(path.c_str(), &file) == 0 && file.st_size >= kFewestBytes;
}

Record read_picture(const PictureRequest& request, Copies* copies) {
  return copies != nullptr ? copies->read(request) : decode_file(request, request.framing);
}

}  // namespace cortado::data
