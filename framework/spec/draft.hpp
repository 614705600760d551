// A net that grows a layer at a time. Each is recorded at once in the phases that it belongs to,
// which checks it and gives its tops their sizes.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "framework/net/recording/recorder.hpp"

namespace cortado::framework {

class Draft {
 public:
  // A layer that reads a blob of one phase alone belongs to that phase. Throws, and changes
  // nothing, if the layer is wrong.
  void add(proto::LayerParameter layer);

  // In TRAIN, or else in TEST. Nothing if neither has the blob.
  std::optional<Dims> sizes_of(const std::string& blob) const;
  // Whether a layer of this name or a blob of this name is in one of the layer's phases.
  bool is_taken(const std::string& name, const proto::LayerParameter& layer) const;

  proto::NetParameter config;

 private:
  struct Phase {
    std::unique_ptr<NetCore> net;
    std::unique_ptr<Recorder> recorder;
    std::set<std::string> names;  // of its layers
    std::map<std::string, Dims> blobs;

    void add(const proto::LayerParameter& layer, proto::Phase phase);
  };

  static bool belongs(const proto::LayerParameter& layer, proto::Phase phase);
  void record(const proto::LayerParameter& layer);

  std::array<Phase, 2> phases_;  // by proto::Phase
};

}  // namespace cortado::framework
