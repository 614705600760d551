#include "framework/train/metrics.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "framework/log.hpp"
#include "framework/proto/board.pb.h"
#include "framework/study/json.hpp"

namespace cortado::framework {

namespace {

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// A run that was killed may have left half a line, and another writer a whole one with no end.
void finish_last_line(const std::string& path) {
  if (!std::filesystem::is_regular_file(path)) return;
  std::ifstream file(path);
  std::string line;
  while (std::getline(file, line) && !file.eof()) line.clear();
  if (line.empty()) return;
  if (line.starts_with(R"({"version":)") && !line.ends_with("}}")) {
    std::filesystem::resize_file(path, std::filesystem::file_size(path) - line.size());
  } else {
    std::ofstream(path, std::ios::app) << '\n';
  }
}

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// CRC-32C, masked as TFRecord files have it.
std::string checksum(const std::string& bytes) {
  uint32_t crc = UINT32_MAX;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  crc = ~crc;
  return bytes_of<uint32_t>((crc >> 15 | crc << 17) + 0xa282ead8U);
}

std::string event_record(const proto::BoardEvent& event) {
  const std::string bytes = event.SerializeAsString();
  const std::string length = bytes_of<uint64_t>(bytes.size());
  return length + checksum(length) + bytes + checksum(bytes);
}

}  // namespace

struct MetricsWriter::File {
  explicit File(std::string name)
      : path(std::move(name)),
        descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
    require(descriptor >= 0, "cannot write {}: {}", path, std::strerror(errno));
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor); }

  // All of the bytes, or none.
  void append(std::string_view bytes) {
    const off_t start = lseek(descriptor, 0, SEEK_END);
    while (fault.empty() && !bytes.empty()) {
      const ssize_t written = write(descriptor, bytes.data(), bytes.size());
      bytes.remove_prefix(std::max<ssize_t>(written, 0));
      if (written >= 0 || errno == EINTR) continue;
      fault = fmt::format("cannot write {}: {}", path, std::strerror(errno));
      log_warning(fault + "; it ends here");
      std::ignore = ftruncate(descriptor, start);
    }
  }

  const std::string path;
  const int descriptor;
  std::string fault;
};

MetricsWriter::MetricsWriter(const std::string& lines_file, const std::string& events_folder) {
  if (!lines_file.empty()) {
    lines_ = std::make_shared<File>(lines_file);
    finish_last_line(lines_file);
  }
  if (events_folder.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(events_folder, error);
  require(!error, "cannot make the folder {}: {}", events_folder, error.message());
  proto::BoardEvent first;
  first.set_wall_time(unix_time());
  first.set_file_version("brain.Event:2");
  events_ = std::make_shared<File>(fmt::format("{}/events.out.tfevents.{:.3f}.cortado.{}",
                                               events_folder, first.wall_time(), getpid()));
  events_->append(event_record(first));
}

void MetricsWriter::operator()(int64_t iteration, const Solver::Metrics& metrics) const {
  proto::BoardEvent event;
  event.set_wall_time(unix_time());
  event.set_step(iteration);
  for (const auto& [name, value] : metrics) {
    proto::BoardEvent::Value& scalar = *event.mutable_summary()->add_value();
    scalar.set_tag(name);
    scalar.set_simple_value(static_cast<float>(value));
  }
  if (lines_) lines_->append(metrics_line(iteration, event.wall_time(), metrics));
  if (events_) events_->append(event_record(event));
}

void MetricsWriter::require_whole() const {
  for (const auto& file : {lines_, events_}) {
    if (file && !file->fault.empty()) throw Error(file->fault);
  }
}

}  // namespace cortado::framework
