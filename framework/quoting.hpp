// Users' names and paths, made safe for the places that show them.
#pragma once

#include <string>
#include <string_view>

namespace cortado::framework {

// One line of valid UTF-8 that cannot steer a terminal. Line breaks, other control characters and
// stray bytes become \n, \x1b and the like. Tabs stay.
std::string printable(std::string_view text);

// The same, and free of markup.
std::string xml_text(std::string_view text);
std::string markdown_text(std::string_view text);

// Quoted if need be. Text that a spreadsheet would run as a formula gets an apostrophe first.
std::string csv_field(std::string text);

}  // namespace cortado::framework
