// From a graph of operators to our list of layers.
#pragma once

#include "cortado/error.hpp"
#include "framework/onnx/import/operators.hpp"
#include "framework/proto/net.pb.h"

namespace cortado::framework::onnx {

struct Translation {
  // An Input layer for each input, and then the rest. The outputs are the tops that nothing reads.
  proto::NetParameter net;
  std::vector<std::vector<SharedConstant>> parameters;  // by layer, each in row-major order
  std::vector<Dims> output_sizes;
};

// Why each of some operators, by name, cannot be translated.
class Refusal : public Error {
 public:
  Refusal(const std::string& message, std::map<std::string, std::string> reasons)
      : Error(message), reasons(std::move(reasons)) {}

  std::map<std::string, std::string> reasons;
};

// Which of the inputs' sizes the net refuses to run without.
enum class Pinned { none, all_but_batch, all };

// `sizes` are the inputs'. The first axis of the first is taken as the batch, and the layers work
// for any other as far as the graph treats its samples alike. Throws one Refusal for all operators
// that cannot be translated.
Translation translate(const OperatorGraph& graph, const std::vector<Dims>& sizes,
                      Pinned pinned = Pinned::none);

// Whether they differ only in the sizes of their inputs.
bool is_same_net(const Translation& a, const Translation& b);

}  // namespace cortado::framework::onnx
