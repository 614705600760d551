#include "framework/infer/mirrored.hpp"

#include <algorithm>

#include "framework/infer/head.hpp"
#include "framework/log.hpp"
#include "framework/net/recording/image_source.hpp"
#include "framework/net/recording/recorder.hpp"

namespace cortado::framework {
namespace {

constexpr const char* kAddedViews = "mirrored views";

// The layer works in place.
void insert_layer(proto::NetParameter& net, int place, const char* type, std::string blob) {
  proto::LayerParameter& layer = *net.add_layer();
  layer.set_name(kAddedViews);
  layer.set_type(type);
  layer.set_origin(net.origin());
  layer.add_bottom(blob);
  layer.add_top(std::move(blob));
  for (int i = net.layer_size() - 1; i > place; --i) net.mutable_layer()->SwapElements(i, i - 1);
}

}  // namespace

void add_mirrored_views(proto::NetParameter& net, bool before_last) {
  if (std::ranges::count(net.layer(), "Views", &proto::LayerParameter::type) > 0) return;
  require(std::ranges::count_if(net.layer(), reads_images) == 1,
          "{}: mirrored views need a net with one Data or ImageData layer; in another, add Views "
          "and MergeViews layers",
          net.origin());
  const std::optional<Head> head = labelled_head(net);
  std::set<std::string> merged;  // blobs that have a row for each image again
  for (int i = 0; i < net.layer_size(); ++i) {
    const proto::LayerParameter layer = net.layer(i);
    if (reads_images(layer) && !layer.top().empty()) insert_layer(net, ++i, "Views", layer.top(0));
    if (layer.bottom().empty()) continue;
    const bool ends = before_last && i + 1 == net.layer_size();
    const bool judges =
        find_layer_type(layer.type()).traits.loss || layer.type() == "Accuracy" ||
        (head && std::ranges::count(layer.bottom(), head->labels) > 0 && layer.bottom_size() > 1);
    // A loss may have its targets first.
    const std::string& scores =
        layer.bottom(head && layer.bottom(0) == head->labels && layer.bottom_size() > 1 ? 1 : 0);
    if ((judges || ends) && merged.insert(scores).second)
      insert_layer(net, i++, "MergeViews", scores);
    if (merged.contains(scores)) merged.insert(layer.top().begin(), layer.top().end());
  }
  require(!merged.empty(),
          "{}: mirrored views need a loss or an Accuracy layer, to tell the net's scores by",
          net.origin());
}

void remove_mirrored_views(proto::NetParameter& net) {
  auto& layers = *net.mutable_layer();
  layers.erase(std::remove_if(layers.begin(), layers.end(),
                              [](const auto& layer) { return layer.name() == kAddedViews; }),
               layers.end());
}

}  // namespace cortado::framework
