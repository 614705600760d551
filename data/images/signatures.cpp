#include "data/images/signatures.hpp"

#include <algorithm>
#include <cctype>

#include "data/formats/mistaken_files.hpp"

namespace cortado::data {
namespace {

using namespace std::string_view_literals;

struct Signature {
  size_t at;
  std::string_view bytes;
  const char* name;
};

constexpr const char* kRaw = "a camera's raw image";

constexpr Signature kUnreadable[] = {
    {4, "jP  \r\n", "a JPEG 2000 image"},
    {0, "\xff\x4f\xff\x51", "a JPEG 2000 image"},
    {4, "JXL \r\n", "a JPEG XL image"},
    {0, "\xff\x0a", "a JPEG XL image"},
    {0, "II\xbc", "a JPEG XR image"},
    {0, "8BPS", "a Photoshop document (PSD)"},
    {0, "gimp xcf", "a GIMP document (XCF)"},
    {0, "%PDF", "a PDF document"},
    {0, "%!PS", "a PostScript or EPS document"},
    {0, "\0\0\1\0"sv, "a Windows icon (ICO)"},
    {0, "icns", "a macOS icon (ICNS)"},
    {0, "DDS ", "a DDS texture"},
    {0, "qoif", "a QOI image"},
    {0, "\x0a\5\1", "a PCX image"},
    {0, "\1\xda", "an SGI image"},
    {0, "v/1\1", "an OpenEXR image"},
    {0, "#?RADIANCE", "a Radiance HDR image"},
    {0, "PF\n", "a PFM image of floats"},
    {0, "Pf\n", "a PFM image of floats"},
    {0, "SIMPLE  =", "a FITS image"},
    {128, "DICM", "a DICOM image"},
    {344, "n+1\0"sv, "a NIfTI volume"},
    {0, "\x93NUMPY", "a NumPy array"},
    {8, "CR\2", kRaw},
    {4, "ftypcrx ", kRaw},
    {0, "FUJIFILMCCD", kRaw},
    {0, "IIRO", kRaw},
    {0, "IIU\0"sv, kRaw},
    {4, "ftyp", "an MP4 or QuickTime video"},
    {8, "AVI ", "an AVI video"},
    {0, "\x1a\x45\xdf\xa3", "a WebM or Matroska video"},
};

bool has(std::string_view file, size_t at, std::string_view part) {
  return at <= file.size() && file.substr(at).starts_with(part);
}

// The first box lists the brands that the file conforms to.
bool has_brand(std::string_view file, std::initializer_list<std::string_view> brands) {
  if (!has(file, 4, "ftyp")) return false;
  for (size_t at = 8; at < std::min<size_t>(static_cast<uint8_t>(file[3]), kSignatureBytes);
       at += 4) {
    for (const std::string_view brand : brands) {
      if (has(file, at, brand)) return true;
    }
  }
  return false;
}

}  // namespace

std::optional<ImageFormat> image_format(std::string_view file) {
  if (file.starts_with("\xff\xd8")) return ImageFormat::jpeg;
  if (file.starts_with("\x89PNG")) return ImageFormat::png;
  if (file.starts_with("GIF87a") || file.starts_with("GIF89a")) return ImageFormat::gif;
  if (file.starts_with("BM") && has(file, 15, "\0\0\0"sv)) return ImageFormat::bmp;
  if (file.size() > 2 && file[0] == 'P' && file[1] >= '1' && file[1] <= '7' &&
      (std::isspace(static_cast<uint8_t>(file[2])) != 0 || file[2] == '#')) {
    return ImageFormat::pnm;
  }
  for (const std::string_view start : {"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv}) {
    if (file.starts_with(start) && !has(file, 0, "II*\0\x10\0\0\0CR\2"sv)) return ImageFormat::tiff;
  }
  if (file.starts_with("RIFF") && has(file, 8, "WEBP")) return ImageFormat::webp;
  if (has_brand(file, {"avif", "avis"})) return ImageFormat::avif;
  if (has_brand(file, {"mif1", "msf1", "heic", "heix"})) return ImageFormat::heif;
  return std::nullopt;
}

std::string unreadable_content(std::string_view file) {
  const std::string cure = ", which cannot be read; convert it to PNG or JPEG";
  for (const Signature& signature : kUnreadable) {
    if (has(file, signature.at, signature.bytes)) return signature.name + cure;
  }
  if (file.ends_with("TRUEVISION-XFILE.\0"sv)) return "a TGA image" + cure;
  const std::string mistake = mistaken_content(file);
  if (!mistake.empty()) return "not a JPEG, PNG or other image, but " + mistake;
  if (file.substr(0, 1024).find("<svg") != std::string_view::npos) return "an SVG drawing" + cure;
  return "not a JPEG, PNG, WebP, TIFF, HEIC, AVIF, BMP, GIF or PNM image; convert or remove it";
}

}  // namespace cortado::data
