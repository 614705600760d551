// Reading and writing the three formats of weights: .caffemodel (current, V1 and NVCaffe's), HDF5
// and safetensors. ONNX files are read as weights too.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "framework/checkpoint/state_dict.hpp"
#include "framework/net/storage.hpp"
#include "framework/proto/model.pb.h"
#include "framework/weights.hpp"

namespace cortado::framework {

// Thrown for a file of a later Cortado. It is not damaged, so resuming must not pass over it.
struct LaterVersion : Error {
  using Error::Error;
};
void require_known_version(const std::string& path, int64_t version, int latest);

struct WeightsFile {
  std::string path;
  // Of a safetensors file, `tensors`; of the others, `layers`.
  std::vector<StoredLayer> layers;
  std::optional<StateDict> tensors;
  bool by_key = false;  // layers of one name are told apart by LayerState::key
  // A file that carries no net has no `version` here, and at most the names of its classes.
  proto::Model model;
};

constexpr const char* kBestWeights = "best.caffemodel";
// The folder of a fit stands for its best weights. Any other path comes back as it is.
std::string weights_meant_by(const std::string& path);

// `path` may be such a folder, or the name of a pretrained model.
WeightsFile read_weights_file(const std::string& path);
std::vector<WeightsFile> read_weights_files(const std::vector<std::string>& paths);
// Tells one file's bytes, or its shards', from another's.
uint32_t weights_fingerprint(const std::string& path);

// Throws, and writes nothing, if a value is not finite. With `read`, which gives the parameters'
// values and gradients from a copy, any thread may call it while the net runs.
void write_weights_file(Net& net, proto::Model model, const std::string& path, WeightFormat format,
                        bool with_gradients, const ReadValues& read = {});

}  // namespace cortado::framework
