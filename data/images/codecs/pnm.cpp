// PBM, PGM, PPM and PAM, through libnetpbm.
#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <mutex>

#include "cortado/require.hpp"
#include "data/images/codecs/codecs.hpp"
// Last, for its macros.
#include <netpbm/pam.h>

namespace cortado::data {
namespace {

// The library's handling of errors is global.
std::mutex library_mutex;
std::string last_error;

// `call` must own nothing, since an error jumps out of it.
template <class Call>
void call_library(const Call& call) {
  const std::lock_guard lock(library_mutex);
  pm_setusererrormsgfn([](const char* message) { last_error = message; });
  std::jmp_buf escape;
  if (setjmp(escape) != 0) {
    pm_setjmpbuf(nullptr);
    fail("the PNM is damaged or cut short: {}", last_error);
  }
  pm_setjmpbuf(&escape);
  call();
  pm_setjmpbuf(nullptr);
}

// Scaled to 16 bits.
std::vector<uint16_t> read_samples(const pam& header) {
  std::vector<sample> row(size_t{1} * header.width * header.depth);
  std::vector<tuple> tuples;
  for (size_t at = 0; at < row.size(); at += header.depth) tuples.push_back(&row[at]);
  std::vector<uint16_t> samples;
  for (int i = 0; i < header.height; ++i) {
    call_library([&] { pnm_readpamrow(&header, tuples.data()); });
    for (const sample value : row)
      samples.push_back((value * 65535 + header.maxval / 2) / header.maxval);
  }
  return samples;
}

}  // namespace

Bitmap decode_pnm(std::string_view file) {
  const bool plain = file[1] <= '3';
  // The library wants a blank after the last number.
  std::string bytes = std::string(file) + (plain ? "\n" : "");
  const std::unique_ptr<FILE, int (*)(FILE*)> stream(fmemopen(bytes.data(), bytes.size(), "r"),
                                                     std::fclose);
  require(stream != nullptr, "there is no memory to read it");
  pam header{};
  call_library([&] { pnm_readpaminit(stream.get(), &header, PAM_STRUCT_SIZE(tuple_type)); });
  require_image_size(header.height, header.width);
  require(header.depth <= 4 && !std::string_view(header.tuple_type).starts_with("CMYK"),
          "it is a PAM of {} channels that are not grey or RGB; convert it to PNG", header.depth);
  Bitmap bitmap{
      .height = header.height, .width = header.width, .channels = static_cast<int>(header.depth)};

  const int64_t count = bitmap.height * bitmap.width * bitmap.channels;
  const int64_t least = file[1] == '4' ? (bitmap.width + 7) / 8 * bitmap.height
                                       : count * (plain ? 1 : header.bytes_per_sample);
  size_t start = std::min<size_t>(std::ftell(stream.get()), file.size());
  // A header that was written as text on Windows ends with two bytes, where the format has one.
  if (file.substr(start - 1).starts_with("\r\n") && file.size() == start + 1 + least) {
    std::fseek(stream.get(), ++start, SEEK_SET);
  }
  require(file.size() >= start + least, "the PNM is cut short");

  if (!plain && header.maxval == 255) {
    bitmap.pixels.assign(&file[start], &file[start] + count);
  } else if (const std::vector<uint16_t> samples = read_samples(header); header.maxval == 65535) {
    set_deep_pixels(bitmap, samples);
  } else {
    for (const int value : samples) bitmap.pixels.push_back((value + 128) / 257);
  }
  return bitmap;
}

}  // namespace cortado::data
