// AVIF, through libavif. libheif reads it too, but misplaces the alpha of a turned image, and
// leaves grey of a limited range unstretched.
#include <avif/avif.h>

#include <bit>

#include "cortado/require.hpp"
#include "data/images/codecs/codecs.hpp"

namespace cortado::data {
namespace {

void check(avifResult result) {
  require(result == AVIF_RESULT_OK, "the AVIF is damaged or cut short: {}",
          avifResultToString(result));
}

// The container's rotation and mirroring take the place of EXIF's.
int orientation_of(const avifImage& image) {
  // By quarter turns anticlockwise: not mirrored, top for bottom, and left for right.
  constexpr int kOrientations[4][3] = {{1, 4, 2}, {8, 5, 7}, {3, 2, 4}, {6, 7, 5}};
  const bool turned = (image.transformFlags & AVIF_TRANSFORM_IROT) != 0;
  const bool mirrored = (image.transformFlags & AVIF_TRANSFORM_IMIR) != 0;
  const auto axis = std::bit_cast<uint8_t>(image.imir);  // versions name its one field differently
  return kOrientations[turned ? image.irot.angle % 4 : 0][mirrored ? 1 + axis % 2 : 0];
}

}  // namespace

Bitmap decode_avif(std::string_view file) {
  const std::unique_ptr<avifDecoder, void (*)(avifDecoder*)> decoder(avifDecoderCreate(),
                                                                     avifDecoderDestroy);
  decoder->strictFlags = AVIF_STRICT_DISABLED;  // early encoders left out some boxes
  check(avifDecoderSetIOMemory(decoder.get(), reinterpret_cast<const uint8_t*>(file.data()),
                               file.size()));
  check(avifDecoderParse(decoder.get()));
  require_image_size(decoder->image->height, decoder->image->width);
  check(avifDecoderNextImage(decoder.get()));
  const avifImage& image = *decoder->image;

  const int channels = image.alphaPlane != nullptr ? 4 : 3;
  avifRGBImage rgb;
  avifRGBImageSetDefaults(&rgb, &image);
  rgb.depth = 8;
  rgb.format = channels == 4 ? AVIF_RGB_FORMAT_RGBA : AVIF_RGB_FORMAT_RGB;
  rgb.rowBytes = image.width * channels;
  std::vector<uint8_t> whole(size_t{1} * image.height * rgb.rowBytes);
  rgb.pixels = whole.data();
  check(avifImageYUVToRGB(&image, &rgb));

  avifCropRect shown = {0, 0, image.width, image.height};
  require((image.transformFlags & AVIF_TRANSFORM_CLAP) == 0 ||
              avifCropRectConvertCleanApertureBox(&shown, &image.clap, image.width, image.height,
                                                  AVIF_PIXEL_FORMAT_YUV444, &decoder->diag) != 0,
          "the AVIF is damaged: {}", +decoder->diag.error);
  Bitmap bitmap{.height = shown.height,
                .width = shown.width,
                .channels = channels,
                .orientation = orientation_of(image)};
  for (int64_t i = 0; i < bitmap.height; ++i) {
    const uint8_t* row = &whole[((shown.y + i) * image.width + shown.x) * channels];
    bitmap.pixels.insert(bitmap.pixels.end(), row, row + bitmap.width * channels);
  }
  return bitmap;
}

}  // namespace cortado::data
