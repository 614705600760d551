// One meaning for each label, whatever source a sample comes from. docs/reference/tasks.md has the
// rules.
#pragma once

#include <string>

#include "framework/net/core.hpp"

namespace cortado::framework {

// Settles the net's classes from its class_name entries or else its data, and has each source give
// their labels. If one cannot, net.label_fault says why.
void line_up_classes(NetCore& net);
// The same for a net whose parameters were trained on `trained`, which hold. They are empty for
// weights that do not tell. `origin` names the weights or the training net.
void line_up_classes(NetCore& net, const proto::Classes& trained, const std::string& origin);

// Whether a last layer that was trained on `trained` suits the data that the net is to train on.
// If it can be made to by taking over their labels, the net does.
bool keeps_classes(NetCore& net, const proto::Classes& trained, const std::string& origin);

// Whether the layer's first bottom holds class scores, and its second their labels.
bool scores_classes(const proto::LayerParameter& layer);

// The two enums have one order.
proto::SourceParameter::Task to_proto(data::Task task);
data::Task from_proto(proto::SourceParameter::Task task);
// "classes", "tags", "numbers" or "masks".
std::string task_name(data::Task task);

// The label's name, or else its number.
std::string class_name(const proto::Classes& classes, int64_t label);
// The names that are not empty, for a message.
std::vector<std::string> named_classes(const proto::Classes& classes);

}  // namespace cortado::framework
