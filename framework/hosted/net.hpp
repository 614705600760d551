// A net inside another framework, which owns every tensor and the arena. Its two halves are planned
// together, once, and then run apart at whatever addresses the host gives.
//
// All that the forward half leaves for the backward one is in the arena. So any number of passes
// may wait for their backward halves, each in an arena of its own.
#pragma once

#include <mutex>

#include "framework/onnx/import/operators.hpp"
#include "framework/runtime.hpp"

namespace cortado::framework {

class Storage;

// One of the host's tensors, of any floating type and layout.
struct Loan {
  std::string name;  // in the graph of operators
  Tensor value;
  // An input that may be a layer's weights or running statistics. The forward half updates the
  // latter in place.
  bool stored = false;
  // Written for an input, and read for an output. Absent if there is none.
  Tensor gradient;
};

class HostedNet {
 public:
  // Where a half runs. Each list has an address for each loan, or null where the half needs none.
  struct Places {
    std::vector<void*> inputs;
    std::vector<void*> outputs;          // for the backward half, their gradients
    std::vector<void*> input_gradients;  // for the backward half
    void* arena = nullptr;
    bool may_capture = true;  // see Executable::run_at()
  };

  // Besides ONNX's operators, there are those of operators.cpp. `options` names a device and a
  // precision. Throws an onnx::Refusal if only some operators are at fault.
  HostedNet(std::vector<onnx::Operator> operators, std::vector<Loan> inputs,
            std::vector<Loan> outputs, const RunOptions& options);

  const Executable& executable() const { return *executable_; }
  // For each input, whether the backward half needs it as the forward half found it.
  std::vector<bool> read_by_backward() const;

  void forward(const Places& places, Stream& stream);
  // It overwrites the arena, so a second call needs a copy that was made before the first.
  void backward(const Places& places, Stream& stream);

 private:
  void run(int part, Bindings bindings, const Places& places, Stream& stream);

  const std::vector<Loan> inputs_, outputs_;
  std::optional<Executable> executable_;
  std::shared_ptr<Storage> constants_;
  std::mutex running_;
};

}  // namespace cortado::framework
