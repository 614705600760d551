#include "framework/hosted/net.hpp"

#include <algorithm>

#include "framework/hosted/recorder.hpp"
#include "framework/log_output.hpp"

namespace cortado::framework {
namespace {

onnx::Translation layers_of(std::vector<onnx::Operator> operators, const std::vector<Loan>& inputs,
                            const std::vector<Loan>& outputs) {
  constexpr int64_t kOpset = 23;
  onnx::OperatorGraph graph{.opset = kOpset, .hosted = true, .operators = std::move(operators)};
  std::vector<Dims> sizes;
  for (const Loan& input : inputs) {
    if (input.stored) {
      graph.stored[input.name] = std::make_shared<onnx::Constant>(
          onnx::Constant{.sizes = input.value.sizes, .source = input.name, .lent = input.value});
    } else {
      graph.inputs.push_back({input.name, std::vector<onnx::Extent>(input.value.rank())});
      sizes.push_back(input.value.sizes);
    }
  }
  for (const Loan& output : outputs) graph.outputs.push_back(output.name);
  // With these, one attempt finds all operators that are refused.
  for (const onnx::Operator& op : graph.operators) {
    if (op.type != "cortado.Result") continue;
    for (const int64_t size : op.attributes.at("sizes").values->integers)
      graph.stated_shapes[op.outputs.at(0)].push_back({size});
  }
  return onnx::translate(graph, sizes);
}

std::vector<Tensor> tensors_of(const Executable& executable, int part) {
  std::vector<Tensor> tensors;
  for (const Step& step : executable.steps()) {
    if (step.part != part) continue;
    for (const Operand& operand : step.problem.operands()) tensors.push_back(operand.tensor);
  }
  return tensors;
}

void bind_all(Bindings& bindings, const std::vector<Loan>& loans, Tensor Loan::* tensor,
              const std::vector<void*>& addresses) {
  require(addresses.size() == loans.size(), "{} addresses were given for {} tensors",
          addresses.size(), loans.size());
  for (size_t i = 0; i < loans.size(); ++i) {
    if (loans[i].*tensor && addresses[i] != nullptr) bindings.bind(loans[i].*tensor, addresses[i]);
  }
}

}  // namespace

HostedNet::HostedNet(std::vector<onnx::Operator> operators, std::vector<Loan> inputs,
                     std::vector<Loan> outputs, const RunOptions& options)
    : inputs_(std::move(inputs)), outputs_(std::move(outputs)) {
  const QuietLog quiet;  // the layers' advice is about configs
  const Recording recording = record_on_loans(layers_of(std::move(operators), inputs_, outputs_),
                                              inputs_, outputs_, options.precision);
  executable_.emplace(recording.graph, options.device, options.graph);
  if (options.device.index < 0) return;
  executable_->build();
  // Few nets have any that they read, and the others then own no memory at all.
  const auto is_constant = [&](const Tensor& x) { return recording.constants->holds(x); };
  if (std::ranges::any_of(tensors_of(*executable_, Pass::kForwardHalf), is_constant) ||
      std::ranges::any_of(tensors_of(*executable_, Pass::kBackwardHalf), is_constant)) {
    constants_ = recording.constants;
    Stream stream(options.device);
    constants_->allocate(stream);
    stream.synchronize();
  }
}

std::vector<bool> HostedNet::read_by_backward() const {
  std::set<uint64_t> buffers;
  for (const Tensor& x : tensors_of(*executable_, Pass::kBackwardHalf)) buffers.insert(x.buffer);
  std::vector<bool> read(inputs_.size());
  for (size_t i = 0; i < read.size(); ++i) read[i] = buffers.contains(inputs_[i].value.buffer);
  return read;
}

void HostedNet::forward(const Places& places, Stream& stream) {
  Bindings bindings;
  bind_all(bindings, inputs_, &Loan::value, places.inputs);
  bind_all(bindings, outputs_, &Loan::value, places.outputs);
  run(Pass::kForwardHalf, std::move(bindings), places, stream);
}

void HostedNet::backward(const Places& places, Stream& stream) {
  Bindings bindings;
  bind_all(bindings, inputs_, &Loan::value, places.inputs);
  bind_all(bindings, inputs_, &Loan::gradient, places.input_gradients);
  bind_all(bindings, outputs_, &Loan::gradient, places.outputs);
  run(Pass::kBackwardHalf, std::move(bindings), places, stream);
}

void HostedNet::run(int part, Bindings bindings, const Places& places, Stream& stream) {
  if (constants_) constants_->bind(bindings);
  const std::lock_guard lock(running_);
  executable_->run_at(bindings, places.arena, stream, part, places.may_capture);
}

}  // namespace cortado::framework
