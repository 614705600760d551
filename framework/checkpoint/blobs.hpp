// Arrays as Caffe's files store them.
#pragma once

#include <string>

#include "framework/parameters.hpp"
#include "framework/proto/blob.pb.h"

namespace cortado::framework {

// Throws if the blob's values do not fill its shape.
Array to_array(const proto::BlobProto& blob);
void to_blob(const Array& array, proto::BlobProto& blob);
// The array with these sizes. Throws unless they are its own, apart from leading ones, which old
// files add.
Array fitted(Array array, const Dims& sizes);
// A file that holds one blob, such as a mean image.
Array read_blob_file(const std::string& path);

}  // namespace cortado::framework
