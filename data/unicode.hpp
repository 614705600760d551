// Names as Unicode, through utf8proc.
#pragma once

#include <string>
#include <string_view>

namespace cortado::data {

bool is_utf8(std::string_view bytes);

// The form in which class names are kept and compared. It joins a letter and its accent, which
// macOS writes apart. Bytes that are not UTF-8 come back as they are.
std::string to_nfc(std::string_view name);

// Changes only A to Z.
std::string to_lower_ascii(std::string_view text);

}  // namespace cortado::data
