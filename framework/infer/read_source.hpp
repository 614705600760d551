// A NetSource whose files have been read.
#pragma once

#include "framework/checkpoint/weights_file.hpp"
#include "framework/model.hpp"
#include "framework/net/core.hpp"

namespace cortado::framework {

// Whether what is named as the net has weights of its own: an ONNX file, a pretrained model, or the
// folder of a fit.
bool brings_weights(const std::string& model);

// Whether a pretrained model that is named as the net brings its weights. Timing needs none.
enum class Fetch { no, if_no_weights };

class ReadSource {
 public:
  explicit ReadSource(NetSource source, Fetch fetch = Fetch::no);

  // Loads and logs the weights, if there are any. With `whole` it throws if they lack a layer,
  // unless the config gives its blobs.
  LoadReport load_into(Net& net, bool whole) const;

  // With its layers selected. Those of images know what the weights tell of theirs.
  proto::NetParameter config;
  // The last net that the weights carry; or with none, the last class names.
  proto::Model model;

 private:
  void read_prototxt(NetSource& source, const proto::NetState& state);
  std::string remedy() const;

  std::vector<WeightsFile> files_;
  bool as_trained_;
};

// A net with a context of its own. Nothing in `options` is unset.
std::unique_ptr<Net> make_net(proto::NetParameter config, const RunOptions& options,
                              DataOptions data = {});

}  // namespace cortado::framework
