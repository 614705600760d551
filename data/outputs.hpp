// Keeps a program from writing over what it reads. It declares its outputs first, and every reader
// of a file, a folder or a database then checks its own path. So inputs that only a config names,
// such as imports and mean files, are covered too.
#pragma once

#include <string>

namespace cortado::data {

// A file or folder that this process is going to write, or "" for none. Throws if it is declared
// already. No thread may be reading yet.
void declare_output(const std::string& path);

// Throws if a declared output is this input or lies inside it, under any name or link.
void require_not_output(const std::string& input);

}  // namespace cortado::data
