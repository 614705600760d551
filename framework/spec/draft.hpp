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
  // A layer belongs to one phase if that is the only one with layers so far. Throws, and changes
  // nothing, if the layer is wrong.
  void add(proto::LayerParameter layer);

  // The number of the last layer that has this top, or -1.
  int last_writer(const std::string& blob) const;
  // The layer that has written over what layer number `writer` gave, or null.
  const proto::LayerParameter* overwriter(const std::string& blob, int writer) const;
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
    std::map<std::string, int> writers;  // of the blobs: numbers in Draft::config

    void add(const proto::LayerParameter& layer, int number, proto::Phase phase);
  };

  static bool belongs(const proto::LayerParameter& layer, proto::Phase phase);
  void record(const proto::LayerParameter& layer, int number);

  std::array<Phase, 2> phases_;  // by proto::Phase
};

}  // namespace cortado::framework
