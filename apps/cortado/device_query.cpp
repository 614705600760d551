// cortado device_query: describes the GPUs, or else the CPU.
#include <algorithm>

#include "apps/cortado/commands.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::app {

using namespace framework;

namespace {

void describe(const Device& device) {
  const auto line = [](const char* name, const auto& value) {
    log_info(fmt::format("{:<31}{}", name, value));
  };
  if (device.is_cuda()) {
    line("Device id:", device.index);
    line("Major revision number:", device.architecture / 10);
    line("Minor revision number:", device.architecture % 10);
  }
  line("Name:", device.name);
  line("Total global memory:", device.memory_bytes);
  line("Free global memory:", device.free_bytes());
  if (device.is_cuda()) line("Total shared memory per block:", device.shared_bytes);
  line(device.is_cuda() ? "Number of multiprocessors:" : "Number of threads:", device.processors);
}

}  // namespace

void device_query(const NetFlags& flags) {
  const std::string& gpus = flags.run.gpu;
  const std::string obstacle = flags.run.cpu || !gpus.empty() ? "" : why_no_cuda();
  if (gpus.empty() && (flags.run.cpu || !obstacle.empty())) {
    if (!obstacle.empty()) log_info("No GPU can be used: " + obstacle);
    describe(Device::cpu());
  } else if (gpus.empty() || gpus == "all") {
    for (int i = 0; i < std::max(1, cuda_device_count()); ++i) describe(Device::cuda(i));
  } else {
    for (const std::string& gpu : split_commas(gpus))
      describe(Device::cuda(parse_count(gpu, "-gpu")));
  }
}

}  // namespace cortado::app
