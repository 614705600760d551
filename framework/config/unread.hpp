// Settings that a config may hold, as in Caffe, but that nothing reads.
#pragma once

#include <string>
#include <vector>

#include "framework/proto/net.pb.h"

namespace cortado::framework {

// The fields of LayerParameter that hold this type's settings, its own first.
std::vector<std::string> messages_of(const std::string& type);

// Warns of each `_param` message that belongs to another type than its layer's. A type with no
// message of its own is passed over, since one from outside this tree may borrow any.
void warn_of_unread_settings(const proto::NetParameter& net);

}  // namespace cortado::framework
