// Training with no framework: gradient descent finds the filter that made some outputs.
#include <cortado/conv.hpp>
#include <cortado/graph.hpp>
#include <cortado/pointwise.hpp>
#include <cstdio>
#include <random>

using namespace cortado;

int main() {
  const Device device = cuda_device_count() > 0 ? Device::cuda() : Device::cpu();
  const Tensor x = Tensor::channels_last(DataType::f32, {8, 1, 9, 9});
  const Tensor w = Tensor::channels_last(DataType::f32, {1, 1, 2, 2});
  const Tensor teacher = Tensor::like(w);
  const Tensor y = Tensor::channels_last(DataType::f32, conv_output_sizes(x.sizes, w.sizes, {}));

  // One step, for a loss of half the mean squared error. Only x and the filters outlive it.
  Graph step;
  for (const Tensor& tensor : {x, w, teacher}) step.external(tensor);
  const Tensor target = Tensor::like(y);
  const Tensor dw = Tensor::like(w);
  step.add(ConvForward{.x = x, .w = teacher, .y = target});
  step.add(ConvForward{.x = x, .w = w, .y = y});
  const Tensor dy = step.evaluate((y - target) / static_cast<double>(y.count()));
  step.add(ConvBackwardFilter{.x = x, .dy = dy, .dw = dw});
  step.add(assign(w, w - 0.5 * dw));
  Executable executable(step, device);

  const Buffer x_data(device, x.bytes());
  const Buffer w_data(device, w.bytes());
  const Buffer teacher_data(device, teacher.bytes());
  const Buffer arena(device, executable.arena_bytes());
  executable.bind({{x, x_data.data()}, {w, w_data.data()}, {teacher, teacher_data.data()}},
                  arena.data());

  Stream stream(device);
  const float wanted[] = {1, -2, 3, -4};
  stream.copy(teacher_data.data(), wanted, sizeof wanted);
  stream.fill(w_data.data(), 0, w.bytes());
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> batch(x.count());
  for (int iteration = 0; iteration < 50; ++iteration) {
    for (float& value : batch) value = normal(random);
    stream.copy(x_data.data(), batch.data(), x.bytes());
    executable.run(stream);
  }

  float found[4];
  stream.copy(found, w_data.data(), sizeof found);
  stream.synchronize();
  std::printf("w = %.3f %.3f %.3f %.3f\n", found[0], found[1], found[2], found[3]);
}
