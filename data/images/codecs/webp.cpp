// WebP, through libwebp. Its decoder of animations reads still images too.
#include <webp/demux.h>

#include <algorithm>

#include "cortado/require.hpp"
#include "data/images/codecs/codecs.hpp"

namespace cortado::data {

Bitmap decode_webp(std::string_view file) {
  const WebPData data = {reinterpret_cast<const uint8_t*>(file.data()), file.size()};
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> chunks(WebPDemux(&data),
                                                                    WebPDemuxDelete);
  require(chunks != nullptr, "the WebP is damaged or cut short");
  Bitmap bitmap{.height = WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT),
                .width = WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH),
                .channels = 4};
  require_image_size(bitmap.height, bitmap.width);
  if (WebPChunkIterator exif; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0) {
    const std::string_view bytes(reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size);
    bitmap.orientation = std::max(1, exif_orientation(bytes));
    WebPDemuxReleaseChunkIterator(&exif);
  }

  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  uint8_t* pixels = nullptr;
  int time = 0;
  require(decoder && WebPAnimDecoderGetNext(decoder.get(), &pixels, &time) != 0,
          "the WebP is damaged or cut short");
  bitmap.pixels.assign(pixels, pixels + 4 * bitmap.height * bitmap.width);
  return bitmap;
}

}  // namespace cortado::data
