#include "framework/zoo/hub.hpp"

#include <curl/curl.h>
#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <memory>

#include "cortado/cache.hpp"
#include "cortado/device.hpp"
#include "cortado/require.hpp"
#include "data/files.hpp"
#include "framework/log_output.hpp"

namespace cortado::framework {
namespace {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool is_offline() {
  std::string value = environment("HF_HUB_OFFLINE");
  for (char& letter : value)
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

std::string sha256_of(const std::string& bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  std::string text;
  for (const unsigned char byte : digest) text += fmt::format("{:02x}", byte);
  return text;
}

bool is_cached(const HubFile& file) {
  std::error_code missing;
  return std::filesystem::file_size(file.path(), missing) == file.bytes &&
         sha256_of(data::read_file(file.path())) == file.sha256;
}

// Spares all callers but one the download. Where there are no locks, each makes its own.
class DownloadLock {
 public:
  explicit DownloadLock(const std::string& path)
      : descriptor_(open((path + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0 || flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
      return;
    log_info("Waiting for another download of " + path);
    flock(descriptor_, LOCK_EX);
  }
  DownloadLock(const DownloadLock&) = delete;
  DownloadLock& operator=(const DownloadLock&) = delete;
  ~DownloadLock() {
    if (descriptor_ >= 0) close(descriptor_);
  }

 private:
  int descriptor_;
};

// A download stays in memory until it has been checked, so a cut one leaves nothing behind.
struct Transfer {
  const HubFile& file;
  std::string bytes;
  bool too_long = false;
  bool shows_bar = log_is_interactive();

  static size_t receive(char* piece, size_t /*one*/, size_t count, void* self) {
    constexpr size_t kWidth = 24;
    Transfer& transfer = *static_cast<Transfer*>(self);
    const size_t total = transfer.file.bytes, before = transfer.bytes.size(), done = before + count;
    transfer.too_long = done > total;
    if (transfer.too_long || count == 0) return 0;
    transfer.bytes.append(piece, count);
    if (transfer.shows_bar && 100 * done / total != 100 * before / total) {
      set_status_line(fmt::format("Downloading [{:<{}}] {:2}% of {}",
                                  std::string(kWidth * done / total, '#'), kWidth,
                                  100 * done / total, format_bytes(total)));
    }
    return count;
  }
};

// libcurl itself reads the variables that name proxies.
std::string download(const HubFile& file) {
  constexpr long kPatienceSeconds = 60, kMostRedirects = 10;
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(
      started == CURLE_OK ? curl_easy_init() : nullptr, curl_easy_cleanup);
  require(handle != nullptr, "libcurl cannot start");
  CURL* curl = handle.get();
  Transfer transfer{file};
  transfer.bytes.reserve(file.bytes);
  std::array<char, CURL_ERROR_SIZE> cause{};
  curl_easy_setopt(curl, CURLOPT_URL, file.url().c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, ("cortado/" + version()).c_str());
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, kMostRedirects);
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kPatienceSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kPatienceSeconds);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Transfer::receive);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE"}) {
    if (const std::string bundle = environment(name); !bundle.empty())
      curl_easy_setopt(curl, CURLOPT_CAINFO, bundle.c_str());
  }
  const CURLcode status = curl_easy_perform(curl);
  set_status_line("");
  require(!transfer.too_long, "the server sent more than its {} bytes", file.bytes);
  require(status == CURLE_OK, "{}", cause[0] != 0 ? cause.data() : curl_easy_strerror(status));
  require(transfer.bytes.size() == file.bytes, "the server sent {} of its {} bytes",
          transfer.bytes.size(), file.bytes);
  const std::string found = sha256_of(transfer.bytes);
  require(found == file.sha256, "what the server sent has the SHA-256 {}, not {}", found,
          file.sha256);
  return std::move(transfer.bytes);
}

void bring(const HubFile& file) {
  const std::string path = file.path();
  require(!is_offline(), "{}HF_HUB_OFFLINE is set",
          data::path_exists(path) ? "the copy in the cache is damaged or another file, and " : "");
  const std::string folder = std::filesystem::path(path).parent_path();
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  require(access(folder.c_str(), W_OK) == 0,
          "cannot write in {}; set CORTADO_CACHE_DIR to a writable folder", folder);
  const DownloadLock lock(path);
  if (is_cached(file)) return;
  if (data::path_exists(path)) log_warning(path + " is damaged or another file; replacing it");
  log_info(fmt::format("Downloading {} ({}) to {}", file.url(), format_bytes(file.bytes), path));
  data::write_file(path, download(file));
}

}  // namespace

std::string HubFile::url() const {
  std::string endpoint = environment("HF_ENDPOINT");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return fmt::format("{}/{}/resolve/main/{}",
                     endpoint.empty() ? "https://huggingface.co" : endpoint, repository, name);
}

std::string HubFile::path() const {
  return fmt::format("{}/{}/{}", hub_cache_folder(), repository, name);
}

std::string hub_cache_folder() {
  std::string folder = cache_folder("hub");
  require(!folder.empty(),
          "there is no HOME to keep downloads in; set CORTADO_CACHE_DIR to a folder");
  return folder;
}

void fetch(const std::vector<HubFile>& files) {
  for (const HubFile& file : files) {
    if (is_cached(file)) continue;
    try {
      bring(file);
    } catch (const Error& error) {
      std::string steps;
      for (const HubFile& lacking : files) {
        if (is_cached(lacking)) continue;
        steps +=
            fmt::format("{}{} as {}", steps.empty() ? "" : " and ", lacking.url(), lacking.path());
      }
      fail("cannot fetch {}/{}: {}. To do without the network here, save {}", file.repository,
           file.name, error.what(), steps);
    }
  }
}

}  // namespace cortado::framework
