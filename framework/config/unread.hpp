// Settings that a config may hold, as in Caffe, but that nothing reads.
#pragma once

#include "framework/proto/net.pb.h"

namespace cortado::framework {

// Warns of each `_param` message that belongs to another type than its layer's. A type with no
// message of its own is passed over, since one from outside this tree may borrow any.
void warn_of_unread_settings(const proto::NetParameter& net);

}  // namespace cortado::framework
