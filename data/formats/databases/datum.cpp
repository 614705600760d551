#include "data/formats/databases/datum.hpp"

#include <climits>
#include <cstring>

#include "cortado/require.hpp"
#include "data/formats/databases/datum.pb.h"
#include "data/images/images.hpp"
#include "data/images/resample.hpp"

namespace cortado::data {
namespace {

bool parse(std::string_view bytes, proto::Datum& datum) {
  return bytes.size() <= INT_MAX &&
         datum.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

std::string serialized(const proto::Datum& datum) {
  require(datum.ByteSizeLong() <= INT_MAX, "a record would be larger than 2 GiB");
  return datum.SerializeAsString();
}

}  // namespace

std::optional<int> datum_label(std::string_view bytes) {
  proto::Datum datum;
  return parse(bytes, datum) ? std::optional(datum.label()) : std::nullopt;
}

Record parse_datum(std::string_view bytes, const Decoding& decoding, const Framing& framing) {
  proto::Datum datum;
  require(parse(bytes, datum), "it is not a Datum, or is damaged");
  Record record;
  if (datum.encoded()) {
    record = decode_image(datum.data(), decoding, framing);
  } else {
    record.sizes = {datum.channels(), datum.height(), datum.width()};
    if (datum.data().empty()) {
      record.type = DataType::f32;
      record.own({reinterpret_cast<const char*>(datum.float_data().data()),
                  datum.float_data_size() * sizeof(float)});
    } else {
      record.own(std::move(*datum.mutable_data()));
    }
    const size_t count = record.pixels.size() / size_of(record.type);
    require(datum.channels() > 0 && datum.height() > 0 && datum.width() > 0 &&
                static_cast<size_t>(product(record.sizes)) == count,
            "it claims to be {} but holds {} values", to_string(record.sizes), count);
    if (framing) record = resample(record, framing(record.sizes[1], record.sizes[2]));
  }
  record.label = datum.label();
  return record;
}

std::string raw_datum(const Record& record) {
  proto::Datum datum;
  datum.set_channels(static_cast<int>(record.sizes[0]));
  datum.set_height(static_cast<int>(record.sizes[1]));
  datum.set_width(static_cast<int>(record.sizes[2]));
  datum.set_label(record.label);
  if (record.type == DataType::u8) {
    datum.set_data(record.pixels.data(), record.pixels.size());
  } else if (!record.pixels.empty()) {
    datum.mutable_float_data()->Resize(static_cast<int>(record.pixels.size() / sizeof(float)), 0);
    std::memcpy(datum.mutable_float_data()->mutable_data(), record.pixels.data(),
                datum.float_data_size() * sizeof(float));
  }
  return serialized(datum);
}

std::string encoded_datum(std::string_view file, int label) {
  proto::Datum datum;
  datum.set_data(file.data(), file.size());
  datum.set_label(label);
  datum.set_encoded(true);
  return serialized(datum);
}

}  // namespace cortado::data
