// A type of layer defined outside Cortado's tree, and a net that uses it.
#include <cstdio>

#include "framework/config/net_config.hpp"
#include "framework/layer.hpp"
#include "framework/net.hpp"

using namespace cortado;
using namespace cortado::framework;

namespace {

// y = x / (1 + |x|)
void softsign(Forward& f) {
  const Tensor x = f.bottom(0);
  const Expression divisor = 1 + formula::abs(x);
  f.set_top(0, f.compute(x, x / divisor));
  f.on_backward([=](Backward& b) { b.set_bottom(0, b.top(0) / (divisor * divisor)); });
}

const LayerType kSoftsign("Softsign", softsign);

constexpr const char* kNet = R"(
  force_backward: true
  layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 2 } } }
  layer { name: "y" type: "Softsign" bottom: "x" top: "y" loss_weight: 1 }
)";

}  // namespace

int main() {
  const RunOptions options{.device = cuda_device_count() > 0 ? Device::cuda() : Device::cpu()};
  Net net(select_layers(parse_net(kNet), proto::TRAIN), std::make_shared<Runtime>(options));
  net.set_input("x", {{1, 2}, {-1, 3}});
  net.keep("x");
  net.forward_backward();
  const std::vector<float> y = net.blob("y").values;
  const std::vector<float> dx = net.blob_gradient("x").values;
  std::printf("y = %g %g, dx = %g %g\n", y[0], y[1], dx[0], dx[1]);
}
