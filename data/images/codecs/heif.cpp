// HEIC, through libheif. It applies the container's rotation and mirroring, which take the place of
// EXIF's.
#include <libheif/heif.h>

#include <algorithm>

#include "cortado/require.hpp"
#include "data/images/codecs/codecs.hpp"

namespace cortado::data {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(const T*)>;

void check(const heif_error& error) {
  require(error.subcode != heif_suberror_Unsupported_codec,
          "libheif has no decoder for this HEIC; install its plugin for libde265, or convert the "
          "image");
  require(error.code == heif_error_Ok, "the HEIC is damaged: {}", error.message);
}

}  // namespace

Bitmap decode_heif(std::string_view file) {
  static const heif_error kStarted = heif_init(nullptr);
  check(kStarted);
  const std::unique_ptr<heif_context, void (*)(heif_context*)> context(heif_context_alloc(),
                                                                       heif_context_free);
  heif_context_set_max_decoding_threads(context.get(), 0);
  check(
      heif_context_read_from_memory_without_copy(context.get(), file.data(), file.size(), nullptr));
  heif_image_handle* primary = nullptr;
  check(heif_context_get_primary_image_handle(context.get(), &primary));
  const Owned<heif_image_handle> handle(primary, heif_image_handle_release);
  require_image_size(heif_image_handle_get_height(primary), heif_image_handle_get_width(primary));

  const bool alpha = heif_image_handle_has_alpha_channel(primary) != 0;
  const std::unique_ptr<heif_decoding_options, void (*)(heif_decoding_options*)> options(
      heif_decoding_options_alloc(), heif_decoding_options_free);
  options->convert_hdr_to_8bit = 1;
  heif_image* decoded = nullptr;
  check(heif_decode_image(primary, &decoded, heif_colorspace_RGB,
                          alpha ? heif_chroma_interleaved_RGBA : heif_chroma_interleaved_RGB,
                          options.get()));
  const Owned<heif_image> image(decoded, heif_image_release);

  Bitmap bitmap{.height = heif_image_get_height(decoded, heif_channel_interleaved),
                .width = heif_image_get_width(decoded, heif_channel_interleaved),
                .channels = alpha ? 4 : 3,
                .premultiplied = heif_image_handle_is_premultiplied_alpha(primary) != 0};
  require_image_size(bitmap.height, bitmap.width);
  int stride = 0;
  const uint8_t* rows = heif_image_get_plane_readonly(decoded, heif_channel_interleaved, &stride);
  const int64_t row_bytes = bitmap.width * bitmap.channels;
  bitmap.pixels.resize(bitmap.height * row_bytes);
  for (int64_t i = 0; i < bitmap.height; ++i) {
    std::copy_n(rows + i * stride, row_bytes, &bitmap.pixels[i * row_bytes]);
  }
  return bitmap;
}

}  // namespace cortado::data
