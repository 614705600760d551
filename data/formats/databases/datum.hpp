// Records to and from Caffe's Datum, which is what a database holds.
#pragma once

#include <optional>

#include "data/formats/dataset.hpp"

namespace cortado::data {

// With a framing, the record's pixels are only the view's.
Record parse_datum(std::string_view bytes, const Decoding& decoding = {},
                   const Framing& framing = {});

// Nothing if it is damaged.
std::optional<int> datum_label(std::string_view bytes);

std::string raw_datum(const Record& record);
// A Datum that holds an image file.
std::string encoded_datum(std::string_view file, int label);

}  // namespace cortado::data
