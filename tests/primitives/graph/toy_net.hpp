// Records small training steps straight into a Graph, in the forms that a framework's layers use,
// and runs them: compiled on a device, or node by node in double precision.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "cortado/graph.hpp"
#include "cortado/pool.hpp"
#include "support/sampler.hpp"

namespace cortado::test {

class ToyNet {
 public:
  using Results = std::vector<std::vector<double>>;  // of each output, in logical order

  ToyNet(DataType type, const Dims& image, uint64_t seed, Math math = Math::exact);

  const Graph& graph() const { return graph_; }
  Tensor input() const { return inputs_[0].first; }

  Tensor conv(const Tensor& x, int64_t channels, int64_t size, int64_t stride = 1,
              bool bias = false, int64_t groups = 1);
  // Normalises and scales, with batch statistics unless `frozen`.
  // Its shifts lie around `offset`.
  Tensor norm(const Tensor& x, bool frozen = false, double offset = 0);
  Tensor activate(const Tensor& x, Activation activation = Activation::relu);
  Tensor add(const Tensor& a, const Tensor& b);
  Tensor max_pool(const Tensor& x);
  Tensor swish(const Tensor& x);  // as three formulas
  Tensor concat(const std::vector<Tensor>& parts);
  Tensor concat(const Tensor& a, const Tensor& b) { return concat({a, b}); }
  // A few random blocks of the above.
  Tensor random_blocks(Tensor x);

  // modern_blocks.cpp: what nets after ResNet are made of.
  Tensor apply(const Tensor& x, const std::string& formula);  // of x
  Tensor layer_scale(const Tensor& x);
  Tensor squeeze_excite(const Tensor& x);
  Tensor layer_norm(const Tensor& x);               // over the channels
  Tensor linear(const Tensor& x, int64_t outputs);  // the same, as a matrix product
  // One block of a random kind. With `smooth`, no activation's slope jumps.
  Tensor modern_block(const Tensor& x, int64_t kind, bool smooth);
  static constexpr int kModernKinds = 6;

  // Makes y an output and, unless `forward_only`, records the backward pass from a random gradient.
  void finish(const Tensor& y, bool forward_only = false);

  // Declares every input but the image frozen.
  void freeze_weights() {
    for (size_t i = 1; i < inputs_.size(); ++i) graph_.freeze(inputs_[i].first);
  }

  // The outputs of the forward pass come first.
  size_t forward_outputs() const { return forward_outputs_; }
  Results run(const Device& device, const GraphOptions& options) const;
  // A gradient jumps when rounding tips a near tie in a ReLU or a max pooling, and neither outcome
  // is wrong. So this gives the outputs and then the tensors that the backward pass decides by.
  Results run_and_watch(const Device& device, const GraphOptions& options) const;
  // With the results of run_and_watch(), its backward pass decides as that run did. With
  // `as_stored`, its forward pass goes on from that run's activations too.
  Results reference(const Results& watched = {}, bool as_stored = false) const;
  // The same for the launches that it compiles to, which tests fusion for a card that is not here.
  Results reference_of(const Executable& compiled) const;

 private:
  struct Decision {
    size_t node;
    Tensor by;  // an activation's output, or a pooling's indices
    // An activation that is pooled is watched through the pooling, since watching its own output
    // would keep the two apart. Only the winners' gates matter.
    std::optional<PoolBackward> through;
    Activation activation = Activation::none;
  };

  Results run(const Device& device, const GraphOptions& options,
              const std::vector<Decision>& watched) const;
  Results evaluate(const std::vector<Problem>& problems, const Results& watched,
                   bool as_stored) const;
  void next_node_decides_by(const Tensor& tensor) {
    decisions_.push_back({graph_.nodes().size(), tensor});
  }
  Tensor new_input(const Tensor& tensor, double low, double high);
  Tensor new_output(const Tensor& tensor);
  void on_backward(const Tensor& y, const std::function<void(const Tensor&)>& record);
  void send(const Tensor& x, const Tensor& dx) { gradients_[x.buffer].push_back(dx); }

  Sampler sampler_;
  Math math_;
  Graph graph_;
  std::vector<std::pair<Tensor, std::vector<double>>> inputs_;
  std::vector<Tensor> outputs_;
  size_t forward_outputs_ = 0;
  std::vector<Decision> decisions_;
  std::map<uint64_t, PoolBackward> poolings_;  // by input: from the output back to it
  std::vector<std::function<void()>> tape_;
  std::map<uint64_t, std::vector<Tensor>> gradients_;
};

// Over the first `outputs` outputs together.
double relative_error(const ToyNet::Results& got, const ToyNet::Results& want,
                      size_t outputs = SIZE_MAX);
// How many there are of each operation.
std::map<std::string, int> launches(const Executable& executable);

}  // namespace cortado::test
