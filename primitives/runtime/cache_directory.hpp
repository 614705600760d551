// Files that are kept between runs to save time: tuning results and compiled kernels.
#pragma once

#include <optional>
#include <string>

namespace cortado {

// Entries live under $CORTADO_CACHE_DIR, else $XDG_CACHE_HOME/cortado, else ~/.cache/cortado, a
// file each. `kind` is the folder and `key` is any text that decides the value.

// Nothing if there is no entry. A damaged one is reported with a warning and counts as none.
std::optional<std::string> read_cache(const std::string& kind, const std::string& key);
// Safe beside other processes. A cache that cannot be written is skipped, with one warning.
// The entries unused for longest are removed, so that the folder takes at most `limit` bytes.
void write_cache(const std::string& kind, const std::string& key, const std::string& value,
                 size_t limit = size_t{256} << 20);

}  // namespace cortado
