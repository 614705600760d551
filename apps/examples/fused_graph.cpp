// A convolution, a bias and a ReLU, recorded apart and run as one launch.
#include <cortado/conv.hpp>
#include <cortado/graph.hpp>
#include <cortado/pointwise.hpp>
#include <cstdio>

using namespace cortado;

int main() {
  const Device device = cuda_device_count() > 0 ? Device::cuda() : Device::cpu();
  const Tensor x = Tensor::channels_last(DataType::f32, {1, 1, 3, 3});
  const Tensor w = Tensor::channels_last(DataType::f32, {1, 1, 2, 2});
  const Tensor bias = Tensor::packed(DataType::f32, {1});
  const Tensor y = Tensor::channels_last(DataType::f32, conv_output_sizes(x.sizes, w.sizes, {}));

  Graph graph;
  for (const Tensor& tensor : {x, w, bias, y}) graph.external(tensor);
  const Tensor sum = Tensor::like(y);
  graph.add(ConvForward{.x = x, .w = w, .y = sum});
  const Tensor biased = graph.evaluate(sum + bias.along(1, 4));
  graph.add(assign(y, formula::activate(Activation::relu, biased)));
  Executable executable(graph, device);

  Stream stream(device);
  std::vector<Buffer> memory;
  const auto upload = [&](const std::vector<float>& values) {
    const Buffer& buffer = memory.emplace_back(device, values.size() * sizeof(float));
    stream.copy(buffer.data(), values.data(), buffer.size());
    return buffer.data();
  };
  std::vector<float> result(y.count());
  const Buffer arena(device, executable.arena_bytes());
  executable.bind({{x, upload({1, 2, 3, 4, 5, 6, 7, 8, 9})},
                   {w, upload({1, 1, 1, 1})},
                   {bias, upload({-15})},
                   {y, upload(result)}},
                  arena.data());
  executable.run(stream);
  stream.copy(result.data(), executable.address(y), y.bytes());
  stream.synchronize();

  std::printf("%zu problems in %zu launch: y = %g %g %g %g\n", graph.nodes().size(),
              executable.steps().size(), result[0], result[1], result[2], result[3]);
}
