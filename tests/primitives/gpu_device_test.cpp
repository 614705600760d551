// What the library asks of the driver: which GPUs it opens, and what its streams and graphs share.
#include "runtime/build_config.hpp"

#if CORTADO_WITH_CUDA

#include <dlfcn.h>

#include <thread>

#include "cortado/pointwise.hpp"
#include "cuda/host.hpp"
#include "runtime/backend.hpp"
#include "runtime/cards.hpp"
#include "runtime/gpu_fault.hpp"
#include "runtime/scratch.hpp"
#include "support/devices.hpp"
#include "support/gpu.hpp"

namespace cortado::test {
namespace {

bool is_open(int index) {
  const auto get_state = reinterpret_cast<int (*)(int, unsigned*, int*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuDevicePrimaryCtxGetState"));
  unsigned flags = 0;
  int active = 0;
  return get_state(index, &flags, &active) != 0 || active != 0;
}

// In a new process, which has opened nothing yet.
void expect_gpu_0_stays_closed(const std::function<void()>& work) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((work(), std::_Exit(is_open(0) ? 1 : 0)), testing::ExitedWithCode(0), "");
}

TEST(GpuContexts, CountingOpensNoGpu) {
  if (cuda_device_count() == 0) return need_gpu();
  expect_gpu_0_stays_closed([] { cuda_device_is_supported(cuda_device_count() - 1); });
}

TEST(GpuContexts, UsingAnotherGpuLeavesTheFirstClosed) {
  if (cuda_device_count() < 2) GTEST_SKIP() << "needs two GPUs";
  expect_gpu_0_stays_closed([] {
    const Device second = Device::cuda(1);
    Stream stream(second);
    Buffer buffer(second, 1024);
    Event event(second);
    stream.fill(buffer.data(), 0, buffer.size());
    event.record(stream);
    std::thread([&] { event.synchronize(); }).join();
    std::thread([&] { buffer = {}; }).join();
    std::thread([&] { const Stream last = std::move(stream); }).join();
  });
}

class Driver : public OnEachDevice {
 protected:
  using Graph = std::shared_ptr<CUgraphExec_st>;

  // As PyTorch does it: only the executable is kept.
  static Graph capture(Stream& stream, const std::function<void()>& work) {
    check_cuda(cudaStreamBeginCapture(cuda_stream(stream), cudaStreamCaptureModeGlobal), "begin");
    work();
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaStreamEndCapture(cuda_stream(stream), &graph), "end");
    check_cuda(cudaGraphInstantiate(&executable, graph), "instantiate");
    cudaGraphDestroy(graph);
    return {executable, cudaGraphExecDestroy};
  }
};
CORTADO_ON_GPU(Driver);

TEST_P(Driver, TellsWhichCodeWasLoaded) {
  const std::string built = CORTADO_CUDA_ARCHITECTURES;
  const Device gpu = unlimited(device());
  EXPECT_NE(built.find(std::to_string(gpu.code_architecture)), std::string::npos);
  if (built.find(std::to_string(gpu.architecture)) != std::string::npos &&
      !driver_ignores_machine_code()) {
    EXPECT_EQ(gpu.code_architecture, gpu.architecture);
  }
  EXPECT_LE(device().code_architecture, device().architecture);
}

TEST_P(Driver, ALimitedGpuRunsTheLesserCardsCode) {
  const Device t4 = limited_to_card(device(), "t4");
  const DeviceScope scope(t4);
  const void* kernel = load_kernel(
      {"__global__ void tell(int* architecture) { *architecture = __CUDA_ARCH__; }", "tell"},
      t4.architecture);
  Stream stream(t4);
  const Buffer result(t4, sizeof(int));
  void* address = result.data();
  void* arguments[] = {static_cast<void*>(&address)};
  check_cuda(cudaLaunchKernel(kernel, {1}, {1}, arguments, 0, cuda_stream(stream)), "launch");
  int architecture = 0;
  stream.copy(&architecture, address, sizeof(int));
  stream.synchronize();
  EXPECT_EQ(architecture, 750);
}

TEST_P(Driver, ALaunchCannotExceedTheCardsSharedMemory) {
  const Problem problem = Problem::parse("softmax_fwd x=f32[4x20000] y=f32[4x20000]");
  if (device().code_architecture < 80) GTEST_SKIP() << "needs code for Ampere or later";
  const Plan plan(problem, device(), {.engine = "rows"});  // it keeps a row of 80,000 bytes
  const std::vector<Operand> operands = problem.operands();
  const Buffer x(device(), operands[0].tensor.bytes()), y(device(), operands[1].tensor.bytes());
  const Bindings bindings{{operands[0].tensor, x.data()}, {operands[1].tensor, y.data()}};
  Stream whole(device()), limited(limited_to_card(device(), "t4"));
  plan.run(bindings, nullptr, whole);
  whole.synchronize();
  try {
    plan.run(bindings, nullptr, limited);
    ADD_FAILURE() << "it was launched";
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("as T4 has 65536"), std::string::npos) << error.what();
  }
}

TEST_P(Driver, GraphsFromOneStreamCanBeReplayedAtOnce) {
  constexpr int kCount = 1 << 20;
  constexpr size_t kRuns = 64;
  const Tensor x = Tensor::packed(DataType::f32, {kCount}), y = Tensor::packed(DataType::f32, {1});
  const Plan plan(Reduce{y, x}, device(), {.engine = "generated:split"});
  Stream captured(device());
  std::vector<Buffer> inputs, sums;
  std::vector<Graph> graphs;
  std::vector<const void*> counters;
  for (const float value : {1.0F, 2.0F}) {
    const std::vector<float> values(kCount, value);
    captured.copy(inputs.emplace_back(device(), x.bytes()).data(), values.data(), x.bytes());
    captured.synchronize();
    auto* results = static_cast<float*>(sums.emplace_back(device(), kRuns * 16).data());
    graphs.push_back(capture(captured, [&] {
      counters.push_back(stream_counters(captured));
      for (size_t run = 0; run < kRuns; ++run) {
        plan.run({{x, inputs.back().data()}, {y, results + 4 * run}},
                 stream_workspace(captured, plan.workspace_bytes()), captured);
      }
    }));
  }
  EXPECT_NE(counters[0], counters[1]);
  EXPECT_NE(counters[0], stream_counters(captured));

  Stream streams[] = {Stream(device()), Stream(device())};
  for (int i = 0; i < 20; ++i)
    check_cuda(cudaGraphLaunch(graphs[i % 2].get(), cuda_stream(streams[i % 2])), "launch");
  for (int i = 0; i < 2; ++i) {
    std::vector<float> results(kRuns * 4);
    streams[i].copy(results.data(), sums[i].data(), sums[i].size());
    streams[i].synchronize();
    for (size_t run = 0; run < kRuns; ++run) ASSERT_EQ(results[4 * run], (i + 1) * kCount);
  }
}

TEST_P(Driver, AGraphKeepsWhatItUsesAndNoLonger) {
  Stream stream(device());
  const Buffer target(device(), 4);
  const auto capture_with = [&](const std::shared_ptr<int>& object) {
    return capture(stream, [&] {
      keep_for_capture(stream, object);
      stream.copy(target.data(), stream_workspace(stream, 1024), 4);
    });
  };
  auto object = std::make_shared<int>();
  const std::weak_ptr<int> watched = object;
  Graph graph = capture_with(std::exchange(object, nullptr));
  const auto is_freed_within = [&](int tries) {
    for (; tries > 0 && !watched.expired(); --tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      capture_with(nullptr);
    }
    return watched.expired();
  };
  EXPECT_FALSE(is_freed_within(10));
  check_cuda(cudaGraphLaunch(graph.get(), cuda_stream(stream)), "launch");
  stream.synchronize();
  graph.reset();
  EXPECT_TRUE(is_freed_within(500));
}

TEST_P(Driver, EachThreadsDefaultStreamHasItsOwnMemory) {
  const Stream stream(device(), cudaStreamPerThread);
  const void* counters = stream_counters(stream);
  const void* workspace = stream_workspace(stream, 1024);
  std::thread([&] {
    EXPECT_NE(stream_counters(stream), counters);
    EXPECT_NE(stream_workspace(stream, 1024), workspace);
  }).join();
  EXPECT_EQ(stream_counters(stream), counters);
}

}  // namespace
}  // namespace cortado::test

#endif
