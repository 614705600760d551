// Between a net's text and its message, for the framework's own readers.
#pragma once

#include <string>

#include "framework/config/expand.hpp"

namespace cortado::framework {

// Upgrades old forms, and notes the net's origin and recipe.
proto::NetParameter net_from(const Expansion& expansion, const std::string& file);
// Rewrites V1 `layers` and top-level inputs in the current form.
void upgrade_net(proto::NetParameter& net);

// Whether the layer's include and exclude rules let it in.
bool is_selected(const proto::LayerParameter& layer, const proto::NetState& state);
// Without its layers' values, and with no trace of where it was read from but its recipe.
proto::NetParameter bare_net(proto::NetParameter net);

std::string message_text(const google::protobuf::Message& message, bool one_line = false);

// Such as `net.prototxt:12: layer "conv1"`, to put before a message.
std::string place_of(const proto::LayerParameter& layer);

}  // namespace cortado::framework
