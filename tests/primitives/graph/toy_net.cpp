#include "primitives/graph/toy_net.hpp"

#include <cmath>

#include "cortado/conv.hpp"
#include "cortado/norm.hpp"
#include "cortado/pointwise.hpp"
#include "cortado/pool.hpp"
#include "runtime/numeric.hpp"

namespace cortado::test {
namespace {

// A channel that a ReLU leaves almost constant multiplies rounding errors by 1 / sqrt(epsilon), and
// these small nets have such channels.
constexpr float kEpsilon = 0.05F;

Tensor floats(int64_t count) { return Tensor::packed(DataType::f32, {count}); }

// Each element's place in its buffer, in logical order.
std::vector<int64_t> places(const Tensor& tensor) {
  std::vector<int64_t> found = {tensor.offset};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    std::vector<int64_t> finer;
    for (const int64_t start : found) {
      for (int64_t i = 0; i < tensor.sizes[axis]; ++i)
        finer.push_back(start + i * tensor.strides[axis]);
    }
    found.swap(finer);
  }
  return found;
}

}  // namespace

ToyNet::ToyNet(DataType type, const Dims& image, uint64_t seed, Math math)
    : sampler_(seed), math_(math) {
  new_input(Tensor::channels_last(type, image), -1, 1);
}

Tensor ToyNet::new_input(const Tensor& tensor, double low, double high) {
  std::vector<double> values(tensor.count());
  for (double& value : values) {
    value = round_to(tensor.type,
                     low + (high - low) * 1e-6 * static_cast<double>(sampler_.between(0, 999999)));
  }
  graph_.external(tensor);
  return inputs_.emplace_back(tensor, std::move(values)).first;
}

Tensor ToyNet::new_output(const Tensor& tensor) {
  graph_.external(tensor);
  return outputs_.emplace_back(tensor);
}

void ToyNet::on_backward(const Tensor& y, const std::function<void(const Tensor&)>& record) {
  tape_.emplace_back([=, this] {
    const std::vector<Tensor>& parts = gradients_.at(y.buffer);
    Tensor dy = parts[0];
    for (size_t i = 1; i < parts.size(); ++i) dy = graph_.evaluate(dy + parts[i]);
    record(dy);
  });
}

Tensor ToyNet::conv(const Tensor& x, int64_t channels, int64_t size, int64_t stride, bool bias,
                    int64_t groups) {
  const int64_t inputs = x.sizes[1] / groups;
  const double bound = std::sqrt(3.0 / static_cast<double>(inputs * size * size));
  const Tensor w =
      new_input(Tensor::channels_last(x.type, {channels, inputs, size, size}), -bound, bound);
  const ConvGeometry geometry{
      .stride = {stride, stride}, .pad = {size / 2, size / 2}, .groups = groups};
  Tensor y = Tensor::channels_last(x.type, conv_output_sizes(x.sizes, w.sizes, geometry));
  graph_.add(ConvForward{.x = x,
                         .w = w,
                         .y = y,
                         .geometry = geometry,
                         .math = math_,
                         .bias = bias ? new_input(floats(channels), -0.5, 0.5) : Tensor{}});
  on_backward(y, [=, this](const Tensor& dy) {
    if (bias) graph_.add(Reduce{new_output(floats(channels)).along(1, 4), dy});
    graph_.add(
        ConvBackwardFilter{x, dy, new_output(Tensor::like(w, DataType::f32)), geometry, math_});
    const Tensor dx = Tensor::like(x);
    graph_.add(ConvBackwardData{dy, w, dx, geometry, math_});
    send(x, dx);
  });
  return y;
}

Tensor ToyNet::norm(const Tensor& x, bool frozen, double offset) {
  const int64_t channels = x.sizes[1];
  const Tensor mean = frozen ? new_input(floats(channels), -0.2, 0.2) : floats(channels);
  const Tensor variance = frozen ? new_input(floats(channels), 0.5, 2) : floats(channels);
  const Tensor scale = new_input(floats(channels), 0.5, 1.5).along(1, 4);
  const Tensor shift = new_input(floats(channels), offset - 0.5, offset + 0.5).along(1, 4);
  const Tensor normalized = Tensor::like(x);
  if (!frozen) {
    graph_.add(Moments{x, mean, variance});
    graph_.add(assign(new_output(floats(channels)), variance * 0.1));
  }
  graph_.add(BatchNormForward{x, mean, variance, normalized, kEpsilon});
  Tensor y = graph_.evaluate(normalized * scale + shift);
  on_backward(y, [=, this](const Tensor& dy) {
    graph_.add(Reduce{new_output(floats(channels)).along(1, 4), dy * normalized});
    graph_.add(Reduce{new_output(floats(channels)).along(1, 4), dy, Reduction::sum,
                      channels % 16 == 0 ? 1.0F : 0.5F});
    const Tensor g = graph_.evaluate(dy * scale);
    if (frozen)
      return send(x, graph_.evaluate(g * formula::rsqrt(variance.along(1, 4) + kEpsilon)));
    const BatchNormSums sums{x, g, mean, variance, floats(channels), floats(channels), kEpsilon};
    const Tensor dx = Tensor::like(x);
    graph_.add(sums);
    graph_.add(BatchNormBackward{x, g, mean, variance, sums.dscale, sums.dshift, dx, kEpsilon});
    send(x, dx);
  });
  return y;
}

Tensor ToyNet::activate(const Tensor& x, Activation activation) {
  Tensor y = graph_.evaluate(formula::activate(activation, x));
  on_backward(y, [=, this](const Tensor& dy) {
    if (const auto pooling = poolings_.find(y.buffer); pooling != poolings_.end()) {
      decisions_.push_back(
          {graph_.nodes().size(), pooling->second.dy, pooling->second, activation});
    } else {
      next_node_decides_by(y);
    }
    send(x, graph_.evaluate(formula::activation_gradient(activation, y, dy)));
  });
  return y;
}

Tensor ToyNet::add(const Tensor& a, const Tensor& b) {
  Tensor y = graph_.evaluate(a + b);
  on_backward(y, [=, this](const Tensor& dy) {
    send(a, dy);
    send(b, dy);
  });
  return y;
}

Tensor ToyNet::max_pool(const Tensor& x) {
  const PoolGeometry geometry{.window = {3, 3}, .stride = {2, 2}, .pad = {1, 1}};
  Tensor y = Tensor::channels_last(x.type, pool_output_sizes(x.sizes, geometry, false));
  const Tensor indices = Tensor::like(y, DataType::u8);
  graph_.add(PoolForward{x, y, indices, geometry});
  poolings_.emplace(x.buffer, PoolBackward{y, indices, x, geometry});
  on_backward(y, [=, this](const Tensor& dy) {
    const Tensor dx = Tensor::like(x);
    next_node_decides_by(indices);
    graph_.add(PoolBackward{dy, indices, dx, geometry});
    send(x, dx);
  });
  return y;
}

Tensor ToyNet::swish(const Tensor& x) {
  const Tensor gate = graph_.evaluate(formula::sigmoid(graph_.evaluate(x * 1.5)));
  Tensor y = graph_.evaluate(x * gate);
  on_backward(y, [=, this](const Tensor& dy) {
    send(x, graph_.evaluate(dy * graph_.evaluate(gate + 1.5 * y * (1 - gate))));
  });
  return y;
}

Tensor ToyNet::concat(const std::vector<Tensor>& parts) {
  Dims sizes = parts[0].sizes;
  sizes[1] = 0;
  for (const Tensor& part : parts) sizes[1] += part.sizes[1];
  Tensor y = Tensor::channels_last(parts[0].type, sizes);
  const auto for_each_slice = [parts](const Tensor& whole, const auto& visit) {
    for (int64_t first = 0; const Tensor& part : parts)
      visit(part, whole.slice(1, std::exchange(first, first + part.sizes[1]), part.sizes[1]));
  };
  for_each_slice(y,
                 [&](const Tensor& part, const Tensor& slice) { graph_.add(assign(slice, part)); });
  on_backward(y, [=, this](const Tensor& dy) {
    for_each_slice(dy, [&](const Tensor& part, const Tensor& slice) { send(part, slice); });
  });
  return y;
}

Tensor ToyNet::random_blocks(Tensor x) {
  x = conv(x, 16, 3);
  for (int64_t blocks = sampler_.between(2, 4); blocks > 0; --blocks) {
    const int64_t width = sampler_.pick({8, 12, 16, 24, 32});
    const int64_t size = sampler_.pick({1, 3});
    const int64_t stride = x.sizes[2] > 8 ? sampler_.between(1, 2) : 1;
    const Activation activation =
        sampler_.pick({Activation::relu, Activation::relu, Activation::relu6});
    const int64_t kind = sampler_.between(0, 7);
    if (kind == 0) x = activate(conv(x, width, size, stride, true), activation);
    if (kind == 1) x = activate(norm(conv(x, width, size, stride), sampler_.one_in(4)), activation);
    if (kind == 2) x = conv(activate(norm(x), activation), width, size, stride);
    if (kind == 3) x = swish(conv(x, width, size));
    if (kind == 4) {
      const Tensor y = conv(x, width, size, 1, true);
      x = max_pool(activate(sampler_.one_in(2) ? norm(y) : y, activation));
    }
    if (kind == 5) {
      const Tensor left = activate(conv(x, width, 1, 1, true));
      x = concat(left, activate(norm(conv(x, 8, 3))));
    }
    if (kind >= 6) {
      const Tensor inner = activate(norm(conv(x, width, 3, kind == 6 ? 1 : stride)));
      const Tensor branch = norm(conv(inner, kind == 6 ? x.sizes[1] : 4 * width, size));
      x = activate(add(branch, kind == 6 ? x : norm(conv(x, 4 * width, 1, stride))));
    }
  }
  return x;
}

void ToyNet::finish(const Tensor& y, bool forward_only) {
  const Tensor last = conv(y, 8, 1);
  graph_.add(assign(new_output(Tensor::like(last, DataType::f32)), last));
  forward_outputs_ = outputs_.size();
  if (forward_only) return;
  // The gradient must wait for the forward pass, as a loss's does.
  send(last, graph_.evaluate(last * 0.25 + new_input(Tensor::like(last), -1, 1)));
  for (auto record = tape_.rbegin(); record != tape_.rend(); ++record) (*record)();
}

ToyNet::Results ToyNet::run(const Device& device, const GraphOptions& options) const {
  return run(device, options, {});
}

ToyNet::Results ToyNet::run_and_watch(const Device& device, const GraphOptions& options) const {
  return run(device, options, decisions_);
}

ToyNet::Results ToyNet::run(const Device& device, const GraphOptions& options,
                            const std::vector<Decision>& watched) const {
  Graph graph = graph_;
  std::vector<Tensor> wanted = outputs_;
  for (const Decision& decision : watched) graph.keep(wanted.emplace_back(decision.by));
  Executable executable(graph, device, options);
  Stream stream(device);
  Bindings bindings;
  std::vector<Buffer> buffers;
  const auto poisoned = [&](size_t bytes) {
    void* data = buffers.emplace_back(device, bytes).data();
    stream.fill(data, 0xff, bytes);
    return data;
  };
  for (const auto& [tensor, values] : inputs_) {
    std::vector<std::byte> bytes(tensor.bytes());
    store_doubles(tensor, values.data(), bytes.data());
    bindings.bind(tensor, poisoned(tensor.bytes()));
    stream.copy(bindings[tensor], bytes.data(), bytes.size());
  }
  for (const Tensor& tensor : outputs_) bindings.bind(tensor, poisoned(tensor.bytes()));
  executable.bind(bindings, poisoned(executable.arena_bytes()));
  executable.run(stream);
  // A replay must find the counters as they began, and the preparations as they were left.
  if (device.is_cuda() || !executable.preparations().empty()) executable.run(stream);
  Results results;
  for (const Tensor& tensor : wanted) {
    std::vector<std::byte> bytes(tensor.bytes());
    stream.copy(bytes.data(), executable.address(tensor), bytes.size());
    stream.synchronize();
    load_doubles(tensor, bytes.data(), results.emplace_back(tensor.count()).data());
  }
  return results;
}

ToyNet::Results ToyNet::reference(const Results& watched, bool as_stored) const {
  std::vector<Problem> problems;
  for (const Graph::Entry& node : graph_.nodes()) problems.push_back(node.problem);
  return evaluate(problems, watched, as_stored);
}

ToyNet::Results ToyNet::reference_of(const Executable& compiled) const {
  std::vector<Problem> problems;
  for (const Step& step : compiled.steps()) problems.push_back(step.problem);
  return evaluate(problems, {}, false);
}

ToyNet::Results ToyNet::evaluate(const std::vector<Problem>& problems, const Results& watched,
                                 bool as_stored) const {
  std::map<uint64_t, std::vector<double>> memory;
  const auto write = [&](const Tensor& tensor, const std::vector<double>& values) {
    std::vector<double>& buffer = memory[tensor.buffer];
    buffer.resize(std::max<size_t>(buffer.size(), tensor.offset + tensor.extent()), NAN);
    const double* value = values.data();
    for (const int64_t place : places(tensor)) buffer[place] = *value++;
  };
  const auto read = [&](const Tensor& tensor) {
    const std::vector<double>& buffer = memory.at(tensor.buffer);
    std::vector<double> values;
    for (const int64_t place : places(tensor)) values.push_back(buffer.at(place));
    return values;
  };
  for (const auto& [tensor, values] : inputs_) write(tensor, values);
  size_t decided = 0;
  for (size_t i = 0; i < problems.size(); ++i) {
    Values values;
    for (const auto& [name, tensor, access] : problems[i].operands()) {
      if (access != Access::write) values[tensor] = read(tensor);
    }
    if (outputs_.size() + decided < watched.size() && decisions_[decided].node == i) {
      const Decision& decision = decisions_[decided];
      values[decision.by] = watched[outputs_.size() + decided];
      if (decision.through) {
        // A winner whose gate is open gets 1 from each of its windows, which opens it again.
        for (double& y : values[decision.by])
          y = passes_gradient(decision.activation, static_cast<float>(y)) ? 1 : 0;
        values[decision.through->indices] = watched[outputs_.size() + decided - 1];
        run_reference(*decision.through, values);
      }
      ++decided;
    }
    run_reference(problems[i], values);
    for (const auto& [name, tensor, access] : problems[i].operands()) {
      if (access != Access::read) write(tensor, values[tensor]);
      for (size_t j = 0; as_stored && j < decisions_.size(); ++j) {
        if (decisions_[j].by == tensor) write(tensor, watched[outputs_.size() + j]);
      }
    }
  }
  Results results;
  for (const Tensor& tensor : outputs_) results.push_back(read(tensor));
  return results;
}

double relative_error(const ToyNet::Results& got, const ToyNet::Results& want, size_t outputs) {
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < std::min(outputs, want.size()); ++i) {
    for (size_t j = 0; j < want[i].size(); ++j) {
      difference += std::pow(got[i][j] - want[i][j], 2);
      size += std::pow(want[i][j], 2);
    }
  }
  return std::sqrt(difference / size);
}

std::map<std::string, int> launches(const Executable& executable) {
  std::map<std::string, int> counts;
  for (const Step& step : executable.steps()) ++counts[step.problem.name()];
  return counts;
}

}  // namespace cortado::test
