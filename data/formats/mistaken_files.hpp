// Names the files that people give by mistake, for weights or for data: a download that failed, an
// archive, or another framework's format. Ask only once a file has proved unreadable.
#pragma once

#include <string>
#include <string_view>

#include "cortado/require.hpp"

namespace cortado::data {

// What these bytes are, and the cure, such as "a Git LFS pointer, ...; run git lfs pull". Empty if
// they are none of the known mistakes.
std::string mistaken_content(std::string_view bytes);

// Throws "PATH is ..." if the file is one of them.
void refuse_mistaken_file(const std::string& path);

// Runs `read`. If that fails and the file is one of them, the error says so instead.
template <class Read>
auto naming_mistakes(const std::string& path, const Read& read) {
  try {
    return read();
  } catch (const Error&) {
    refuse_mistaken_file(path);
    throw;
  }
}

}  // namespace cortado::data
