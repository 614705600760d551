#include "apps/cortado/study/metrics.hpp"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "apps/cortado/study/json.hpp"
#include "framework/log.hpp"

namespace cortado::app {

using namespace framework;

namespace {

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// As a run that was killed may leave its file.
bool ends_within_line(const std::string& path) {
  if (!std::filesystem::is_regular_file(path)) return false;
  std::ifstream file(path);
  return file.seekg(-1, std::ios::end) && file.get() != '\n';
}

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// The protocol buffers' wire format. An Event has too few fields to be worth a compiled schema.
std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}
std::string field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) { return varint(number << 3 | 1) + bytes_of(value); }
std::string field(int number, float value) { return varint(number << 3 | 5) + bytes_of(value); }
std::string field(int number, const std::string& value) {
  return varint(number << 3 | 2) + varint(value.size()) + value;
}

// Field numbers of TensorBoard's Event, Summary and Summary.Value.
constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5;
constexpr int kValue = 1, kTag = 1, kSimpleValue = 2;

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

std::string event_record(double time, const std::string& fields) {
  const std::string event = field(kWallTime, time) + fields;
  const std::string length = bytes_of<uint64_t>(event.size());
  return length + checksum(length) + event + checksum(event);
}

}  // namespace

void MetricsWriter::File::open(const std::string& name) {
  std::FILE* opened = std::fopen(name.c_str(), "ab");
  require(opened != nullptr, "cannot write {}: {}", name, std::strerror(errno));
  path = name;
  stream.reset(opened, [](std::FILE* file) { std::fclose(file); });
}

void MetricsWriter::File::append(const std::string& bytes) {
  if (!stream) return;
  const size_t written = std::fwrite(bytes.data(), 1, bytes.size(), stream.get());
  if (written == bytes.size() && std::fflush(stream.get()) == 0) return;
  log_warning(fmt::format("cannot write {}: {}; it ends here", path, std::strerror(errno)));
  stream.reset();
}

MetricsWriter::MetricsWriter(const std::string& lines_file, const std::string& events_folder) {
  if (!lines_file.empty()) {
    lines_.open(lines_file);
    if (ends_within_line(lines_file)) lines_.append("\n");
  }
  if (events_folder.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(events_folder, error);
  require(!error, "cannot make the folder {}: {}", events_folder, error.message());
  const double time = unix_time();
  events_.open(
      fmt::format("{}/events.out.tfevents.{:.3f}.cortado.{}", events_folder, time, getpid()));
  events_.append(event_record(time, field(kFileVersion, std::string("brain.Event:2"))));
}

void MetricsWriter::operator()(int64_t iteration,
                               const std::vector<std::pair<std::string, double>>& metrics) {
  const double time = unix_time();
  std::string values, summary;
  for (const auto& [name, value] : metrics) {
    const auto number = static_cast<float>(value);
    values += fmt::format("{}{}: {}", values.empty() ? "" : ", ", json_string(name),
                          std::isfinite(number) ? fmt::format("{}", number) : "null");
    summary += field(kValue, field(kTag, name) + field(kSimpleValue, number));
  }
  lines_.append(
      fmt::format("{{\"version\": {}, \"iteration\": {}, \"time\": {:.3f}, \"values\": {{{}}}}}\n",
                  kMetricsVersion, iteration, time, values));
  events_.append(event_record(time, field(kStep, iteration) + field(kSummary, summary)));
}

}  // namespace cortado::app
