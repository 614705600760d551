#include "framework/quoting.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "data/unicode.hpp"

namespace cortado::framework {
namespace {

// The C0 and C1 controls, Unicode's two line breaks, and the two code points that XML forbids.
bool is_control(std::string_view letter) {
  return (letter < " " && letter != "\t") || (letter >= "\x7f" && letter <= "\u009f") ||
         letter == "\u2028" || letter == "\u2029" || letter == "\xef\xbf\xbe" ||
         letter == "\xef\xbf\xbf";
}

// Replaces each of the `special` characters by what `escape` makes of it, once the text is
// printable.
template <class Escape>
std::string escaped(std::string_view text, std::string_view special, const Escape& escape) {
  std::string result;
  for (const char letter : printable(text))
    result += special.find(letter) != std::string_view::npos ? escape(letter) : std::string{letter};
  return result;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto first = static_cast<unsigned char>(text[0]);
    const std::string_view letter = text.substr(0, std::max(1, std::countl_one(first)));
    const bool plain = data::is_utf8(letter) && !is_control(letter);
    result += plain ? std::string(letter) : first == '\n' ? "\\n" : fmt::format("\\x{:02x}", first);
    text.remove_prefix(plain ? letter.size() : 1);
  }
  return result;
}

std::string csv_field(std::string text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  const bool negative_number =
      text.starts_with('-') && text.find_first_not_of("0123456789.", 1) == std::string::npos;
  if (first != std::string::npos && text.find_first_of("=+-@") == first && !negative_number)
    text.insert(0, "'");
  // Some spreadsheets split at semicolons or tabs, whatever the file's name says.
  if (text.find_first_of(",;\t\"\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

std::string xml_text(std::string_view text) {
  return escaped(text, "&<>\"", [](char letter) { return fmt::format("&#{};", int{letter}); });
}

std::string markdown_text(std::string_view text) {
  return escaped(text, "\\`*_[<&|", [](char letter) { return std::string{'\\', letter}; });
}

}  // namespace cortado::framework
