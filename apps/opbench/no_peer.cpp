// Stands in for cudnn_peer.cpp where cuDNN is not installed.
#include "opbench/peer.hpp"

namespace cortado::opbench {

std::string peer_version() { return ""; }

std::optional<PeerResult> time_peer(const Problem& /*problem*/,
                                    const verify::Workload& /*workload*/, Stream& /*stream*/,
                                    const PeerOptions& /*options*/) {
  return std::nullopt;
}

}  // namespace cortado::opbench
