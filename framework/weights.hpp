// Weights in Caffe's files: .caffemodel (current, V1 and NVCaffe's), and HDF5.
#pragma once

#include <string>
#include <vector>

#include "framework/net.hpp"

namespace cortado::framework {

// Of layers that have parameters.
struct LoadReport {
  std::vector<std::string> loaded;
  std::vector<std::string> skipped;  // in the files but not in the net
  std::vector<std::string> fresh;    // in the net but not in the files
};

// Loads by layer name, into every net that has the layer; later files win. Throws if a layer's
// shapes differ, or if a file matches no layer at all. `fresh` speaks of the first net.
LoadReport load_weights(const std::vector<Net*>& nets, const std::vector<std::string>& paths);

enum class WeightFormat { binary, hdf5 };

// Throws, and writes nothing, if a value is not finite. With `read` (internal), which gives the
// parameters' values and gradients from a copy, any thread may call it while the net runs.
void save_weights(Net& net, const std::string& path, WeightFormat format = WeightFormat::binary,
                  bool with_gradients = false, const ReadValues& read = {});

// The class names that a file of weights keeps, by label. Empty if it has none.
std::vector<std::string> read_class_names(const std::string& path);

// Internal, from here on.

// With other advice for a layer that does not fit.
LoadReport load_weights(const std::vector<Net*>& nets, const std::vector<std::string>& paths,
                        const std::string& remedy);

// Throws if the blob's values do not fill its shape.
Array to_array(const proto::BlobProto& blob);
void to_blob(const Array& array, proto::BlobProto& blob);
// The array with these sizes. Throws unless they are its own, apart from leading ones, which old
// files add.
Array fitted(Array array, const Dims& sizes);
// A file that holds one blob, such as a mean image.
Array read_blob_file(const std::string& path);

void log_report(const LoadReport& report);

}  // namespace cortado::framework
