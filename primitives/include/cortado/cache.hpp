// Where files are kept between runs to save time.
#pragma once

#include <string>

namespace cortado {

// The folder `kind` in $CORTADO_CACHE_DIR, else $XDG_CACHE_HOME/cortado, else ~/.cache/cortado. It
// need not exist. Empty if none of those variables is set.
std::string cache_folder(const std::string& kind);

}  // namespace cortado
