// cuDNN, the peer that operations are measured against. No other program links it.
#pragma once

#include <optional>
#include <string>

#include "verify/workload.hpp"

namespace cortado::opbench {

struct PeerResult {
  double seconds = 0;
  size_t workspace_bytes = 0;
};

struct PeerOptions {
  int plans = 10;               // how many of the plans that its heuristics rank first are timed
  bool compiled_plans = false;  // whether those that it compiles at run time count
};

// Such as "9.14.0", or "" in a build without cuDNN.
std::string peer_version();

// Times cuDNN's fastest plan. Nothing if the problem is not a plain convolution, attention,
// recurrent layer or group norm, or if cuDNN has no plan for it.
std::optional<PeerResult> time_peer(const Problem& problem, const verify::Workload& workload,
                                    Stream& stream, const PeerOptions& options);

}  // namespace cortado::opbench
