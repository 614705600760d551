// Stands in for each codec whose library this build lacks.
#include <sstream>

#include "cortado/require.hpp"
#include "data/images/codecs/codecs.hpp"

namespace cortado::data {
namespace {

[[maybe_unused]] [[noreturn]] void refuse(const char* kind, const char* library) {
  fail(
      "it is {}, and this build lacks {}; install that and build again in a new folder, or convert "
      "the file to PNG",
      kind, library);
}

}  // namespace

#ifndef CORTADO_WITH_AVIF
Bitmap decode_avif(std::string_view /*file*/) { refuse("an AVIF", "libavif"); }
#endif

#ifndef CORTADO_WITH_HEIF
Bitmap decode_heif(std::string_view /*file*/) { refuse("a HEIC", "libheif 1.13"); }
#endif

#ifndef CORTADO_WITH_BMP_RUNS
void decode_bmp_runs(std::string_view /*file*/, Bitmap& /*bitmap*/) {
  refuse("a run-length BMP", "GraphicsMagick");
}
#endif

#ifndef CORTADO_WITH_PNM
// Raw bytes under a bare header need no library.
Bitmap decode_pnm(std::string_view file) {
  std::istringstream header(std::string(file.substr(2, 64)));
  Bitmap bitmap{.channels = file[1] == '5' ? 1 : 3};
  int most = 0;
  header >> bitmap.width >> bitmap.height >> most;
  if ((file[1] != '5' && file[1] != '6') || most != 255 || header.eof())
    refuse("a PNM of another kind than raw 8-bit", "libnetpbm 11");
  require_image_size(bitmap.height, bitmap.width);
  const std::string_view pixels = file.substr(static_cast<size_t>(header.tellg()) + 3);
  require(std::ssize(pixels) == bitmap.height * bitmap.width * bitmap.channels,
          "the PNM is damaged or cut short");
  bitmap.pixels.assign(pixels.begin(), pixels.end());
  return bitmap;
}
#endif

}  // namespace cortado::data
