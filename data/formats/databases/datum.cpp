#include "data/formats/databases/datum.hpp"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <climits>

#include "data/images/images.hpp"
#include "data/images/resample.hpp"
#include "cortado/require.hpp"

namespace cortado::data {
namespace {

namespace io = google::protobuf::io;

enum Field { kChannels = 1, kHeight, kWidth, kData, kLabel, kFloatData, kEncoded, kFields };
enum Wire { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

class Writer {
 public:
  void number(Field field, int64_t value) {
    io::StringOutputStream sink(&bytes_);
    io::CodedOutputStream out(&sink);
    out.WriteTag(field << 3 | kVarint);
    out.WriteVarint64(value);
  }
  void bytes(Field field, std::string_view value) {
    io::StringOutputStream sink(&bytes_);
    io::CodedOutputStream out(&sink);
    out.WriteTag(field << 3 | kBytes);
    out.WriteVarint64(value.size());
    out.WriteRaw(value.data(), static_cast<int>(value.size()));
  }
  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

struct Fields {
  int numbers[kFields] = {};
  std::string_view pixels;
  std::string floats;
};

// Nothing if the bytes are not a Datum.
std::optional<Fields> parse_fields(std::string_view bytes) {
  if (bytes.size() > INT_MAX) return std::nullopt;
  io::CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                          static_cast<int>(bytes.size()));
  Fields fields;
  auto& [numbers, pixels, floats] = fields;
  while (!in.ExpectAtEnd()) {
    const uint32_t tag = in.ReadTag(), field = tag >> 3, wire = tag & 7;
    uint64_t value = wire == kFixed32 ? 4 : 8;
    const bool known = wire == kVarint || wire == kBytes ? in.ReadVarint64(&value)
                                                         : wire == kFixed32 || wire == kFixed64;
    const size_t start = in.CurrentPosition();
    if (field == 0 || !known || (wire != kVarint && value > bytes.size() - start))
      return std::nullopt;
    if (wire == kVarint) {
      if (field < kFields) numbers[field] = static_cast<int>(value);
      continue;
    }
    in.Skip(static_cast<int>(value));
    if (field == kData) pixels = bytes.substr(start, value);
    if (field == kFloatData) floats += bytes.substr(start, value);
  }
  return fields;
}

}  // namespace

std::optional<int> datum_label(std::string_view bytes) {
  const std::optional<Fields> fields = parse_fields(bytes);
  return fields ? std::optional(fields->numbers[kLabel]) : std::nullopt;
}

Record parse_datum(std::string_view bytes, const Decoding& decoding, const Framing& framing) {
  require(bytes.size() <= INT_MAX, "it is larger than 2 GiB");
  std::optional<Fields> fields = parse_fields(bytes);
  require(fields.has_value(), "it is not a Datum, or is damaged");
  auto& [numbers, pixels, floats] = *fields;
  Record record;
  if (numbers[kEncoded] != 0) {
    record = decode_image(pixels, decoding, framing);
  } else {
    record.sizes = {numbers[kChannels], numbers[kHeight], numbers[kWidth]};
    record.pixels = pixels;
    if (pixels.empty()) {
      record.type = DataType::f32;
      record.own(std::move(floats));
    }
    require(record.pixels.size() % size_of(record.type) == 0, "its last float is cut short");
    const size_t count = record.pixels.size() / size_of(record.type);
    require(numbers[kChannels] > 0 && numbers[kHeight] > 0 && numbers[kWidth] > 0 &&
                static_cast<size_t>(product(record.sizes)) == count,
            "it claims to be {} but holds {} values", to_string(record.sizes), count);
    if (framing) record = resample(record, framing(record.sizes[1], record.sizes[2]));
  }
  record.label = numbers[kLabel];
  return record;
}

std::string raw_datum(const Record& record) {
  Writer writer;
  for (const Field field : {kChannels, kHeight, kWidth}) {
    writer.number(field, record.sizes[field - kChannels]);
  }
  writer.bytes(record.type == DataType::u8 ? kData : kFloatData, record.pixels);
  writer.number(kLabel, record.label);
  return writer.take();
}

std::string encoded_datum(std::string_view file, int label) {
  Writer writer;
  writer.bytes(kData, file);
  writer.number(kLabel, label);
  writer.number(kEncoded, 1);
  return writer.take();
}

}  // namespace cortado::data
