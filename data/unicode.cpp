#include "data/unicode.hpp"

#include <utf8proc.h>

#include <cstdlib>
#include <memory>

namespace cortado::data {
namespace {

const utf8proc_uint8_t* start_of(std::string_view bytes) {
  return reinterpret_cast<const utf8proc_uint8_t*>(bytes.data());
}

}  // namespace

bool is_utf8(std::string_view bytes) {
  return utf8proc_decompose(start_of(bytes), std::ssize(bytes), nullptr, 0, UTF8PROC_STABLE) >= 0;
}

std::string to_nfc(std::string_view name) {
  utf8proc_uint8_t* composed = nullptr;
  const utf8proc_ssize_t size = utf8proc_map(start_of(name), std::ssize(name), &composed,
                                             utf8proc_option_t(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<void, void (*)(void*)> owner(composed, std::free);
  return size < 0 ? std::string(name) : std::string(composed, composed + size);
}

std::string to_lower_ascii(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = letter >= 'A' && letter <= 'Z' ? letter + 32 : letter;
  return lower;
}

}  // namespace cortado::data
