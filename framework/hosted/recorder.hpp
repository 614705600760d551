// Records a net's layers on the host's tensors, in place of a store of parameters.
#pragma once

#include "framework/hosted/net.hpp"
#include "framework/net/recording/pass.hpp"
#include "framework/onnx/import/translate.hpp"

namespace cortado::framework {

struct Recording {
  Graph graph;                         // of two parts, of which the second may be empty
  std::shared_ptr<Storage> constants;  // all that is external but not lent
};

Recording record_on_loans(const onnx::Translation& layers, const std::vector<Loan>& inputs,
                          const std::vector<Loan>& outputs, Precision precision);

}  // namespace cortado::framework
