// An entry is a file named by a hash of its key. Format 1:
//
//   cortado-cache 1 <bytes of key> <hash of key and value>\n<key><value>
#include "runtime/cache_directory.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

#include "cortado/cache.hpp"
#include "runtime/numeric.hpp"

namespace cortado {
namespace {

namespace fs = std::filesystem;

// FNV-1a, because std::hash may change between compilers.
uint64_t hash(const std::string& text) {
  uint64_t value = 0xcbf29ce484222325;
  for (const char c : text) value = (value ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return value;
}

fs::path cache_root() {
  const std::pair<const char*, const char*> places[] = {
      {"CORTADO_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "cortado"}, {"HOME", ".cache/cortado"}};
  for (const auto& [variable, below] : places) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return {};
}

fs::path entry_path(const std::string& kind, const std::string& key) {
  return cache_root() / kind / fmt::format("{:016x}", hash(key));
}

std::string entry_text(const std::string& key, const std::string& value) {
  return fmt::format("cortado-cache 1 {} {:016x}\n", key.size(), hash(key + value)) + key + value;
}

// An entry, or what a writer that was killed left aside. The folder may hold a user's files too.
bool is_ours(const std::string& name) {
  return std::min(name.size(), name.find_first_not_of("0123456789abcdef")) == 16 &&
         (name.size() == 16 ||
          (name[16] == '.' && name.find_first_not_of(".0123456789", 16) == name.npos));
}

// A small file takes a whole block of the disk.
uintmax_t disk_bytes(uintmax_t size) { return round_up(size, uintmax_t{4096}); }

// Removes the entries that have gone unused for longest, until the rest take at most `limit`.
void trim(const fs::path& folder, uintmax_t limit) {
  struct File {
    fs::file_time_type used;
    uintmax_t bytes;
    fs::path path;
  };
  std::vector<File> files;
  std::error_code error;  // other processes may be removing the same files
  for (fs::directory_iterator at(folder, error); at != fs::directory_iterator();
       at.increment(error)) {
    if (!is_ours(at->path().filename().string())) continue;
    const uintmax_t size = at->file_size(error);
    if (!error) files.push_back({at->last_write_time(error), disk_bytes(size), at->path()});
  }
  std::ranges::sort(files, std::greater(), &File::used);
  uintmax_t total = 0;
  for (const File& file : files) {
    total += file.bytes;
    if (total > limit) fs::remove(file.path, error);
  }
}

// Listing a full folder is slow, so a process trims it at its first write, with room to spare, and
// again when it has filled that room.
void make_room(const fs::path& folder, uintmax_t bytes, uintmax_t limit) {
  static std::mutex mutex;
  static std::map<fs::path, uintmax_t> rooms;
  const std::lock_guard lock(mutex);
  uintmax_t& room = rooms[folder];
  if (room < bytes) {
    room = std::max(limit / 8, bytes);
    trim(folder, limit - std::min(room, limit));
  }
  room -= bytes;
}

}  // namespace

std::string cache_folder(const std::string& kind) {
  return cache_root().empty() ? "" : cache_root() / kind;
}

std::optional<std::string> read_cache(const std::string& kind, const std::string& key) {
  if (cache_root().empty()) return std::nullopt;
  const fs::path path = entry_path(kind, key);
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream contents;
  contents << file.rdbuf();
  const std::string text = contents.str();
  const std::string value = text.substr(std::min(text.size(), entry_text(key, "").size()));
  if (text == entry_text(key, value)) {
    std::error_code ignored;  // a cache that is read-only is never trimmed either
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
    return value;
  }
  fmt::print(stderr, "warning: ignoring the damaged cache file {}; it will be made again\n",
             path.string());
  return std::nullopt;
}

void write_cache(const std::string& kind, const std::string& key, const std::string& value,
                 size_t limit) {
  if (cache_root().empty()) return;
  static std::atomic<int> writes = 0;
  static std::atomic<bool> warned = false;
  const fs::path path = entry_path(kind, key);
  const fs::path aside = fmt::format("{}.{}.{}", path.string(), getpid(), ++writes);
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  const std::string text = entry_text(key, value);
  make_room(path.parent_path(), disk_bytes(text.size()), limit);
  std::ofstream file(aside, std::ios::binary);
  file << text;
  file.close();
  if (file) fs::rename(aside, path, error);
  if (file && !error) return;
  fs::remove(aside, error);
  if (!warned.exchange(true)) {
    fmt::print(stderr, "warning: cannot write to {}; set CORTADO_CACHE_DIR to a writable folder\n",
               path.parent_path().string());
  }
}

}  // namespace cortado
