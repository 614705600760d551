// Where a command's results go.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "data/files.hpp"

namespace cortado::app {

// Throws now, instead of after the measuring, unless each of the named files can be written.
// Call it before reading anything: from then on an input that one would overwrite is refused.
void require_outputs(std::initializer_list<std::string> paths);
// Writes the file, or to stdout for "-", or nowhere for "".
void write_output(const std::string& path, const std::string& text);
// The same for an output that `produce` hands over in pieces.
void write_output(const std::string& path, const data::Produce& produce);
// Both throw if stdout cannot be written.
void print(std::string_view text);
void flush_stdout();
// Prints the text, unless stdout is taken by one of these outputs.
void print_unless_taken(const std::string& text, std::initializer_list<std::string> paths);

// Aligned columns that are also a Markdown table. The first row is the heading. Columns that hold
// words go left, and those that hold numbers right.
using Row = std::vector<std::string>;
std::string table(std::vector<Row> rows);

}  // namespace cortado::app
