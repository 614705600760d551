// Weights in Caffe's files, .caffemodel and HDF5, and in safetensors. Those that Cortado writes
// also carry their net, its preprocessing and its class names.
#pragma once

#include <string>
#include <vector>

#include "framework/net.hpp"

namespace cortado::framework {

// Of layers that have parameters.
struct LoadReport {
  std::vector<std::string> loaded;
  std::vector<std::string> skipped;  // in the files but not in the net
  std::vector<std::string> fresh;    // in the net but not loaded
};

// Loads by layer name, into every net that has the layer; later files win. Throws if a layer's
// shapes differ, or if a file matches no layer at all. `fresh` speaks of the first net.
//
// If that is a TEST net, it takes the files' class names. A TRAIN net keeps its own, and leaves its
// last layer fresh if the file's was trained on other classes.
LoadReport load_weights(const std::vector<Net*>& nets, const std::vector<std::string>& paths);
void log_report(const LoadReport& report);

enum class WeightFormat { binary, hdf5 };

// A path that ends in .safetensors or .h5 gets that format, whatever `format` says. Throws, and
// writes nothing, if a value is not finite. One that ends in .onnx gets an ONNX model.
void save_weights(Net& net, const std::string& path, WeightFormat format = WeightFormat::binary,
                  bool with_gradients = false);

// The class names that a file of weights keeps, by label. Empty if it has none.
std::vector<std::string> read_class_names(const std::string& path);

}  // namespace cortado::framework
