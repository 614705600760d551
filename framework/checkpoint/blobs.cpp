#include "framework/checkpoint/blobs.hpp"

#include <algorithm>
#include <climits>

#include "data/files.hpp"
#include "data/formats/mistaken_files.hpp"
#include "framework/log.hpp"

namespace cortado::framework {
namespace {

std::vector<float> raw_values(const proto::BlobProto& blob) {
  const std::string& bytes = blob.raw_data();
  if (blob.raw_data_type() == proto::DOUBLE) {
    std::vector<double> doubles(bytes.size() / sizeof(double));
    std::copy_n(bytes.data(), doubles.size() * sizeof(double),
                reinterpret_cast<char*>(doubles.data()));
    return {doubles.begin(), doubles.end()};
  }
  require(blob.raw_data_type() <= proto::FLOAT16, "a blob holds integers");
  const DataType type = blob.raw_data_type() == proto::FLOAT ? DataType::f32 : DataType::f16;
  std::vector<float> values(bytes.size() / size_of(type));
  load_values(Tensor::packed(type, {std::ssize(values)}), bytes.data(), values.data());
  return values;
}

}  // namespace

Array to_array(const proto::BlobProto& blob) {
  Array array;
  if (blob.has_num() || blob.has_channels() || blob.has_height() || blob.has_width()) {
    array.sizes = {blob.num(), blob.channels(), blob.height(), blob.width()};
  } else {
    array.sizes.assign(blob.shape().dim().begin(), blob.shape().dim().end());
  }
  if (!blob.raw_data().empty()) {
    array.values = raw_values(blob);
  } else if (!blob.double_data().empty()) {
    array.values.assign(blob.double_data().begin(), blob.double_data().end());
  } else {
    array.values.assign(blob.data().begin(), blob.data().end());
  }
  const bool positive =
      std::all_of(array.sizes.begin(), array.sizes.end(), [](int64_t size) { return size > 0; });
  require(positive && product(array.sizes) == std::ssize(array.values),
          "a blob of shape [{}] holds {} values; the file is damaged, or from a fork with its own "
          "format",
          to_string(array.sizes), array.values.size());
  return array;
}

void to_blob(const Array& array, proto::BlobProto& blob) {
  blob.mutable_shape()->mutable_dim()->Add(array.sizes.begin(), array.sizes.end());
  blob.mutable_data()->Add(array.values.begin(), array.values.end());
}

Array fitted(Array array, const Dims& sizes) {
  const auto significant = [](const Dims& all) {
    return Dims(std::find_if(all.begin(), all.end(), [](int64_t size) { return size != 1; }),
                all.end());
  };
  require(significant(array.sizes) == significant(sizes),
          "the stored shape is {}, but {} is needed", to_string(array.sizes), to_string(sizes));
  array.sizes = sizes;
  return array;
}

Array read_blob_file(const std::string& path) {
  return data::naming_mistakes(path, [&] {
    proto::BlobProto blob;
    require(blob.ParseFromString(data::read_file(path, INT_MAX)), "{} is not a .binaryproto file",
            path);
    return within(path, [&] { return to_array(blob); });
  });
}

}  // namespace cortado::framework
