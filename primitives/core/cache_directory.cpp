// An entry is a file named by a hash of its key. Format 1:
//
//   cortado-cache 1 <bytes of key> <hash of key and value>\n<key><value>
#include "core/cache_directory.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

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

}  // namespace

std::optional<std::string> read_cache(const std::string& kind, const std::string& key) {
  if (cache_root().empty()) return std::nullopt;
  const fs::path path = entry_path(kind, key);
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream contents;
  contents << file.rdbuf();
  const std::string text = contents.str();
  const std::string value = text.substr(std::min(text.size(), entry_text(key, "").size()));
  if (text == entry_text(key, value)) return value;
  fmt::print(stderr, "warning: ignoring the damaged cache file {}; it will be made again\n",
             path.string());
  return std::nullopt;
}

void write_cache(const std::string& kind, const std::string& key, const std::string& value) {
  if (cache_root().empty()) return;
  static std::atomic<int> writes = 0;
  static std::atomic<bool> warned = false;
  const fs::path path = entry_path(kind, key);
  const fs::path aside = fmt::format("{}.{}.{}", path.string(), getpid(), ++writes);
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  std::ofstream file(aside, std::ios::binary);
  file << entry_text(key, value);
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
