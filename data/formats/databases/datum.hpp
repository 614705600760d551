// Caffe's Datum, the record of a database. It is read straight off the wire, so that pixels are
// copied once: from the database's pages into the batch.
#pragma once

#include <optional>

#include "data/formats/dataset.hpp"

namespace cortado::data {

// The record's pixels may point into `bytes`. With a framing, they are only the view's.
Record parse_datum(std::string_view bytes, const Decoding& decoding = {},
                   const Framing& framing = {});

// Nothing if it is damaged.
std::optional<int> datum_label(std::string_view bytes);

std::string raw_datum(const Record& record);
// A Datum that holds an image file.
std::string encoded_datum(std::string_view file, int label);

}  // namespace cortado::data
