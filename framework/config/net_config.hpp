// From a net's file to the list of layers that one phase runs.
#pragma once

#include <string>

#include "framework/config/overrides.hpp"
#include "framework/proto/net.pb.h"

namespace cortado::framework {

// Both expand the text and upgrade old forms. The file may also be an ONNX model.
proto::NetParameter read_net(const std::string& file, Overrides& overrides);
proto::NetParameter parse_net(const std::string& text);

// Adds `state` to the net's own, and keeps the layers whose rules then hold.
proto::NetParameter select_layers(proto::NetParameter net, const proto::NetState& state);
proto::NetParameter select_layers(proto::NetParameter net, proto::Phase phase);

// The batch size of the first layer that sets one, or 0.
int64_t batch_size(proto::NetParameter net);
void set_batch_size(proto::NetParameter& net, int64_t batch);

// Plain Caffe text, with no trace of where it was read from.
std::string net_text(proto::NetParameter net);

}  // namespace cortado::framework
