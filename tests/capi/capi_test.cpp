// cortado.h, through the shared library.
#include <algorithm>
#include <cmath>
#include <latch>
#include <map>
#include <memory>
#include <thread>

#include "cortado.h"
#include "support/devices.hpp"

namespace {

using Floats = std::vector<float>;

#define EXPECT_OK(call) EXPECT_EQ(call, CORTADO_OK) << cortado_last_error()

testing::AssertionResult refused(cortado_status status, const std::string& words,
                                 cortado_status wanted = CORTADO_INVALID) {
  const std::string message = cortado_last_error();
  if (status == wanted && message.find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ", " << message;
}

// A stream, and handles that last as long as it does.
class Caller {
 public:
  explicit Caller(int device)
      : device(device), stream(make(cortado_stream_create, cortado_stream_destroy, device)) {}

  template <class Create, class Handle, class... Args>
  Handle* make(Create create, void (*destroy)(Handle*), Args... args) {
    Handle* handle = nullptr;
    EXPECT_OK(create(args..., &handle));
    handles_.emplace_back(handle, destroy);
    return handle;
  }
  cortado_tensor* tensor(const char* text) {
    return make(cortado_tensor_parse, cortado_tensor_destroy, text);
  }
  cortado_problem* problem(const char* line,
                           const std::map<std::string, cortado_tensor*>& tensors = {}) {
    cortado_problem* problem = make(cortado_problem_create, cortado_problem_destroy, line);
    for (const auto& [name, tensor] : tensors) {
      EXPECT_OK(cortado_problem_set_tensor(problem, name.c_str(), tensor));
    }
    return problem;
  }
  cortado_plan* plan(const cortado_problem* problem, const char* options = nullptr) {
    return make(cortado_plan_create, cortado_plan_destroy, problem, device, options);
  }
  cortado_executable* compile(const cortado_graph* graph, const char* options = nullptr) {
    return make(cortado_executable_create, cortado_executable_destroy, graph, device, options);
  }
  void* memory(size_t bytes) {
    void* data = nullptr;
    make(cortado_buffer_create, cortado_buffer_destroy, device, bytes, &data);
    return data;
  }
  cortado_binding upload(const char* name, const Floats& values) {
    const size_t bytes = values.size() * sizeof(float);
    void* data = memory(bytes);
    EXPECT_OK(cortado_stream_copy(stream, data, values.data(), bytes));
    return {name, data, bytes};
  }
  Floats download(const cortado_binding& binding) const {
    Floats values(binding.bytes / sizeof(float));
    EXPECT_OK(cortado_stream_copy(stream, values.data(), binding.data, binding.bytes));
    EXPECT_OK(cortado_stream_synchronize(stream));
    return values;
  }

  // Both return the values of the last binding.
  Floats run(const cortado_plan* plan, const std::vector<cortado_binding>& bindings) {
    size_t bytes = 0;
    EXPECT_OK(cortado_plan_workspace_bytes(plan, &bytes));
    EXPECT_OK(
        cortado_plan_run(plan, bindings.data(), bindings.size(), memory(bytes), bytes, stream));
    return download(bindings.back());
  }
  Floats run(cortado_executable* executable, const std::vector<cortado_binding>& bindings,
             int part = CORTADO_ALL_PARTS) {
    size_t bytes = 0;
    EXPECT_OK(cortado_executable_arena_bytes(executable, &bytes));
    EXPECT_OK(cortado_executable_bind(executable, bindings.data(), bindings.size(), memory(bytes),
                                      bytes));
    EXPECT_OK(cortado_executable_run(executable, part, stream));
    return download(bindings.back());
  }

 private:
  std::vector<std::shared_ptr<void>> handles_;

 public:
  const int device;
  cortado_stream* const stream;
};

class CApi : public cortado::test::OnEachDevice {
 protected:
  int index() const { return device().is_cuda() ? device().index : CORTADO_CPU; }
};
CORTADO_ON_EACH_DEVICE(CApi);

// Each output is its window's top left value less twice the bottom right one.
constexpr const char* kConv = "conv_fprop x=f32[1x1x3x3] w=f32[1x1x2x2] y=f32[1x1x2x2]";
std::vector<cortado_binding> conv_operands(Caller& c) {
  return {c.upload("x", {9, 2, 7, 8, 1, 3, 4, 5, 0}), c.upload("w", {1, 0, 0, -2}),
          c.upload("y", {0, 0, 0, 0})};
}

// y = relu(conv(x, w))
cortado_graph* conv_relu(Caller& c, const char* x_text, const char* w_text, const char* y_text) {
  cortado_graph* graph = c.make(cortado_graph_create, cortado_graph_destroy);
  cortado_tensor* x = c.tensor(x_text);
  cortado_tensor* w = c.tensor(w_text);
  cortado_tensor* sum = c.tensor(y_text);
  cortado_tensor* y = c.tensor(y_text);
  EXPECT_OK(cortado_graph_external(graph, "x", x));
  EXPECT_OK(cortado_graph_external(graph, "w", w));
  EXPECT_OK(cortado_graph_external(graph, "y", y));
  EXPECT_OK(cortado_graph_add(graph, c.problem("conv_fprop", {{"x", x}, {"w", w}, {"y", sum}})));
  EXPECT_OK(
      cortado_graph_add(graph, c.problem("pointwise f=max(in0,0)", {{"in0", sum}, {"y", y}})));
  return graph;
}

TEST_P(CApi, RefusesAnOutputThatIsBoundOverAnotherTensor) {
  Caller c(index());
  std::vector<cortado_binding> bindings = conv_operands(c);
  bindings[2].data = static_cast<const float*>(bindings[0].data) + 4;
  const cortado_plan* plan = c.plan(c.problem(kConv), "workspace_limit=0");
  const char* words = "y is written, but overlaps x";
  EXPECT_TRUE(refused(cortado_plan_run(plan, bindings.data(), 3, nullptr, 0, c.stream), words));
  cortado_executable* graph =
      c.compile(conv_relu(c, "f32[1x1x3x3]", "f32[1x1x2x2]", "f32[1x1x2x2]"));
  EXPECT_TRUE(refused(cortado_executable_bind(graph, bindings.data(), 3, nullptr, 0), words));
}

TEST_P(CApi, AnAddendMayBeBoundToTheOutput) {
  Caller c(index());
  const cortado_problem* sum = c.problem("matmul a=f32[2x2] b=f32[2x2] c=f32[2x2] addend=f32[2x2]");
  const bool has_cublas = device().is_cuda() && !device().name.ends_with("from PTX");
  for (const char* options : {"", has_cublas ? "engine=cublas" : "workspace_limit=0"}) {
    const cortado_binding result = c.upload("c", {100, 200, 300, 400});
    EXPECT_EQ(c.run(c.plan(sum, options), {c.upload("a", {1, 2, 3, 4}),
                                           c.upload("b", {5, 6, 7, 8}),
                                           {"addend", result.data, result.bytes},
                                           result}),
              (Floats{119, 222, 343, 450}));
  }
}

TEST(CApiVersion, MatchesTheLibrary) {
  int built_for = -1;
  int found = -1;
  EXPECT_EQ(cortado_version(&built_for, &found), cortado::version());
  EXPECT_TRUE(built_for == 0 || built_for >= 13000) << built_for;
  EXPECT_GE(found, cortado_gpu_count() > 0 ? 1 : 0);
  EXPECT_EQ(cortado_version(nullptr, nullptr), cortado::version());
  EXPECT_EQ(cortado_gpu_count(), cortado::cuda_device_count());
}

TEST_P(CApi, RunsALineWithAChangedSetting) {
  Caller c(index());
  cortado_problem* problem = c.problem(kConv);
  const cortado_plan* plan = c.plan(problem, "workspace_limit=0 deterministic=1");
  EXPECT_OK(cortado_problem_set(problem, "activation", "relu6"));
  EXPECT_EQ(c.run(plan, conv_operands(c)), (Floats{7, -4, -2, 1}));
  EXPECT_EQ(c.run(c.plan(problem), conv_operands(c)), (Floats{6, 0, 0, 1}));
  const char* text = "";
  EXPECT_OK(cortado_plan_describe(plan, &text));
  EXPECT_TRUE(std::string(text).starts_with(std::string(kConv) + " # ")) << text;
}

TEST_P(CApi, BindsViewsAndFormulaInputsByTheCallersNames) {
  Caller c(index());
  const int64_t sizes[] = {2, 3};
  const int64_t two[] = {2};
  const int64_t down[] = {3};
  cortado_tensor* matrix =
      c.make(cortado_tensor_create, cortado_tensor_destroy, CORTADO_F32, 2, sizes, nullptr, 16);
  const auto column = [&](int i) {
    return c.make(cortado_tensor_view, cortado_tensor_destroy, matrix, 1, two, down, i);
  };
  const cortado_plan* plan = c.plan(c.problem("pointwise y=f32[2] f=subtract(in1,in0)",
                                              {{"in0", column(0)}, {"in1", column(2)}}));
  const cortado_binding first = c.upload("in0", {1, 2, 4, 8, 16, 32});
  std::vector<cortado_binding> bindings = {
      first, {"in1", static_cast<const float*>(first.data) + 2, 16}, c.upload("y", {0, 0})};
  EXPECT_EQ(c.run(plan, bindings), (Floats{3, 24}));

  bindings[1].data = first.data;
  EXPECT_TRUE(refused(cortado_plan_run(plan, bindings.data(), 3, nullptr, 0, c.stream),
                      "in1 shares its buffer"));
  cortado_tensor* view = nullptr;
  EXPECT_TRUE(refused(cortado_tensor_view(matrix, 1, two, down, 3, &view), "does not lie within"));

  cortado_graph* graph = c.make(cortado_graph_create, cortado_graph_destroy);
  EXPECT_OK(cortado_graph_external(graph, "column", column(0)));
  EXPECT_OK(cortado_graph_add(graph, c.problem("pointwise f=1", {{"y", matrix}})));
  cortado_executable* executable = nullptr;
  EXPECT_TRUE(
      refused(cortado_executable_create(graph, index(), "", &executable), "y reaches beyond"));
}

TEST_P(CApi, FusesAGraphAndRunsItsParts) {
  Caller c(index());
  cortado_graph* graph = conv_relu(c, "f32[1x1x3x3]", "f32[1x1x2x2]", "f32[1x1x2x2]");
  for (const auto& [options, launches] : {std::pair("", 1), std::pair("fuse=0", 2)}) {
    cortado_executable* executable = c.compile(graph, options);
    const char* text = "";
    EXPECT_OK(cortado_executable_describe(executable, &text));
    EXPECT_EQ(std::ranges::count(std::string(text), '\n'), launches) << text;
    EXPECT_EQ(c.run(executable, conv_operands(c)), (Floats{7, 0, 0, 1}));
  }
  cortado_tensor* z = c.tensor("f32[1]");
  EXPECT_TRUE(refused(cortado_graph_external(graph, "y", z), "already called 'y'"));
  EXPECT_OK(cortado_graph_external(graph, "z", z));
  EXPECT_OK(cortado_graph_cut(graph));
  EXPECT_OK(cortado_graph_add(graph, c.problem("pointwise f=add(in0,1)", {{"in0", z}, {"y", z}})));
  std::vector<cortado_binding> bindings = conv_operands(c);
  bindings.push_back(c.upload("z", {5}));
  cortado_executable* executable = c.compile(graph);
  EXPECT_EQ(c.run(executable, bindings, 0), Floats{5});
  EXPECT_EQ(c.run(executable, bindings, 1), Floats{6});
  EXPECT_TRUE(refused(cortado_executable_run(executable, 2, c.stream), "no part 2"));
}

TEST_P(CApi, QueuesOnTheCallersStream) {
  Caller c(index());
  cortado::Stream own(device());
  cortado_stream* borrowed =
      c.make(cortado_stream_borrow, cortado_stream_destroy, index(), own.native());
  const std::vector<cortado_binding> bindings = conv_operands(c);
  EXPECT_OK(cortado_stream_synchronize(c.stream));
  const cortado_plan* plan = c.plan(c.problem(kConv), "workspace_limit=0");
  EXPECT_OK(cortado_plan_run(plan, bindings.data(), 3, nullptr, 0, borrowed));
  own.synchronize();
  EXPECT_EQ(c.download(bindings[2]), (Floats{7, -4, -2, 1}));
}

// Calls the function once for each pointer argument, with that one null.
template <class... Params, class... Args>
void expect_nulls_refused(cortado_status (*function)(Params...), Args... args) {
  for (size_t target = 0; target < sizeof...(Params); ++target) {
    std::tuple<Params...> values(args...);
    size_t place = 0;
    bool changed = false;
    const auto clear = [&]<class T>(T& value) {
      if (place++ != target) return;
      if constexpr (std::is_pointer_v<T>) changed = std::exchange(value, nullptr) != nullptr;
    };
    std::apply([&](auto&... each) { (clear(each), ...); }, values);
    if (!changed) continue;
    EXPECT_TRUE(refused(std::apply(function, values), " is null")) << "argument " << target;
  }
}

TEST_P(CApi, RefusesNullPointers) {
  Caller c(index());
  cortado_tensor* tensor = c.tensor("f32[1]");
  cortado_problem* problem = c.problem(kConv);
  cortado_plan* plan = c.plan(problem, "engine=im2col");
  cortado_graph* graph = conv_relu(c, "f32[1x1x3x3]", "f32[1x1x2x2]", "f32[1x1x2x2]");
  cortado_executable* executable = c.compile(graph, "fuse=0");
  const std::vector<cortado_binding> bindings = conv_operands(c);
  size_t bytes = size_t{64} << 20;
  void* data = c.memory(bytes);
  const int64_t one[] = {1};
  const char* text = nullptr;

  expect_nulls_refused(cortado_stream_copy, c.stream, data, one, 8);
  expect_nulls_refused(cortado_stream_synchronize, c.stream);
  expect_nulls_refused(cortado_problem_set_tensor, problem, "x", tensor);
  expect_nulls_refused(cortado_problem_set, problem, "pad", "1,1");
  expect_nulls_refused(cortado_plan_workspace_bytes, plan, &bytes);
  expect_nulls_refused(cortado_plan_describe, plan, &text);
  expect_nulls_refused(cortado_plan_run, plan, bindings.data(), 3, data, bytes, c.stream);
  expect_nulls_refused(cortado_graph_external, graph, "z", tensor);
  expect_nulls_refused(cortado_graph_add, graph, problem);
  expect_nulls_refused(cortado_graph_cut, graph);
  expect_nulls_refused(cortado_executable_arena_bytes, executable, &bytes);
  expect_nulls_refused(cortado_executable_describe, executable, &text);
  expect_nulls_refused(cortado_executable_bind, executable, bindings.data(), 3, data, bytes);
  expect_nulls_refused(cortado_executable_run, executable, 0, c.stream);

  cortado_stream* stream = nullptr;
  cortado_buffer* buffer = nullptr;
  cortado_tensor* view = nullptr;
  expect_nulls_refused(cortado_stream_create, index(), &stream);
  expect_nulls_refused(cortado_buffer_create, index(), 4, &data, &buffer);
  expect_nulls_refused(cortado_tensor_view, tensor, 1, one, nullptr, 0, &view);
  expect_nulls_refused(cortado_tensor_create, CORTADO_F32, 1, one, nullptr, 16, &tensor);
  expect_nulls_refused(cortado_tensor_parse, "f32[1]", &tensor);
  expect_nulls_refused(cortado_plan_create, problem, index(), nullptr, &plan);
  expect_nulls_refused(cortado_problem_create, kConv, &problem);
  expect_nulls_refused(cortado_executable_create, graph, index(), nullptr, &executable);
  expect_nulls_refused(cortado_graph_create, &graph);
  EXPECT_TRUE(tensor == nullptr && plan == nullptr && problem == nullptr && executable == nullptr);
  cortado_plan_destroy(nullptr);
}

TEST_P(CApi, RefusesBadProblemsAndOptions) {
  Caller c(index());
  const std::string conv = kConv;
  const std::tuple<std::string, const char*, const char*> kCases[] = {
      {"conv_fprop x=f32[1x1x3x3] w=f32[1x1x2x2] y=f32[1x1x3x3]", "", "1x1x2x2"},
      {"conv_fprop", "", "conv_fprop: x"},
      {conv + " strides=1,1", "", "no field 'strides'"},
      {conv + " stride=one", "", "'one' is not an integer"},
      {conv + " bias=1", "", "bias must be a tensor"},
      {conv + " pad=f32[1]", "", "pad is a setting"},
      {"pointwise y=f32[1] f=in0", "", "in0, which is not given"},
      {conv, "fuse=0", "no option 'fuse'"},
      {conv, "workspace_limit=-1", "not a number of bytes"},
      {conv, "tune", "name=value"},
  };
  cortado_plan* plan = nullptr;
  for (const auto& [line, options, words] : kCases) {
    EXPECT_TRUE(
        refused(cortado_plan_create(c.problem(line.c_str()), index(), options, &plan), words));
  }
  EXPECT_TRUE(refused(
      cortado_plan_create(c.problem(kConv), index(), "engine=im2col workspace_limit=0", &plan),
      "im2col", CORTADO_UNSUPPORTED));
  EXPECT_TRUE(refused(cortado_plan_create(c.problem(kConv), cortado_gpu_count(), "", &plan), "CUDA",
                      CORTADO_DEVICE_ERROR));
  EXPECT_TRUE(refused(cortado_plan_create(c.problem(kConv), -2, "", &plan), "device is -2"));
  cortado_problem* problem = nullptr;
  EXPECT_TRUE(refused(cortado_problem_create("convolve", &problem), "conv_fprop"));
}

TEST(CApiTensor, RefusesBadDescriptions) {
  const int64_t good[] = {2, 2};
  const int64_t negative[] = {2, -2};
  const int64_t huge[] = {INT64_MAX, 2};
  cortado_tensor* t = nullptr;
  EXPECT_TRUE(refused(cortado_tensor_create(0, 2, good, nullptr, 16, &t), "type is 0"));
  EXPECT_TRUE(refused(cortado_tensor_create(CORTADO_F32, 9, good, nullptr, 16, &t), "rank is 9"));
  EXPECT_TRUE(refused(cortado_tensor_create(CORTADO_F32, 2, negative, nullptr, 16, &t), "2x-2"));
  EXPECT_TRUE(refused(cortado_tensor_create(CORTADO_F32, 2, good, negative, 16, &t), "negative"));
  EXPECT_TRUE(refused(cortado_tensor_create(CORTADO_F32, 2, huge, nullptr, 16, &t), "807x2"));
  EXPECT_TRUE(
      refused(cortado_tensor_create(CORTADO_F32, 2, good, nullptr, 2, &t), "alignment is 2"));
  EXPECT_TRUE(refused(cortado_tensor_parse("f64[2]", &t), "is not a tensor"));
}

TEST_P(CApi, RefusesWrongMemoryAndWritesNothing) {
  Caller c(index());
  const cortado_plan* plan = c.plan(c.problem(kConv), "engine=im2col");
  cortado_executable* executable =
      c.compile(conv_relu(c, "f32[1x1x3x3]", "f32[1x1x2x2]", "f32[1x1x2x2]"), "fuse=0");
  const std::vector<cortado_binding> good = conv_operands(c);
  size_t workspace = 0;
  size_t arena = 0;
  EXPECT_OK(cortado_plan_workspace_bytes(plan, &workspace));
  EXPECT_OK(cortado_executable_arena_bytes(executable, &arena));
  char* scratch = static_cast<char*>(c.memory(workspace + arena + 256));
  const auto expect_refused = [&](const std::vector<cortado_binding>& given, void* data,
                                  size_t shortfall, const char* words) {
    EXPECT_TRUE(refused(
        cortado_plan_run(plan, given.data(), given.size(), data, workspace - shortfall, c.stream),
        words));
    EXPECT_TRUE(refused(
        cortado_executable_bind(executable, given.data(), given.size(), data, arena - shortfall),
        words));
  };
  const auto &x = good[0], &w = good[1], &y = good[2];
  expect_refused(good, scratch, 1, "are needed");
  expect_refused(good, scratch + 4, 0, "not aligned to 256");
  expect_refused({x, w}, scratch, 0, "y has no address");
  expect_refused({x, w, y, y}, scratch, 0, "y is bound twice");
  expect_refused({x, w, {"z", y.data, 16}}, scratch, 0, "no tensor is called 'z'");
  expect_refused({x, w, {nullptr, y.data, 16}}, scratch, 0, "null name");
  expect_refused({x, w, {"y", nullptr, 16}}, scratch, 0, "y is bound to a null pointer");
  expect_refused({x, w, {"y", y.data, 15}}, scratch, 0, "takes 16 bytes, but is bound to 15");
  expect_refused({x, w, {"y", scratch + 4, 16}}, scratch, 0, "not aligned to 16");
  EXPECT_TRUE(refused(cortado_executable_run(executable, 0, c.stream), "no addresses yet"));
  EXPECT_EQ(c.download(y), Floats(4));
}

TEST_P(CApi, EightThreadsGiveTheSingleThreadedResults) {
  constexpr int kThreads = 8;
  Caller main(index());
  const cortado_plan* shared = main.plan(
      main.problem("conv_wgrad x=f32[4x8x12x12]:nhwc dy=f32[4x8x10x10]:nhwc dw=f32[8x8x3x3]:nhwc"),
      "deterministic=1");
  const cortado_graph* graph =
      conv_relu(main, "f32[4x8x12x12]:nhwc", "f32[8x8x3x3]:nhwc", "f32[4x8x10x10]:nhwc");
  const auto work = [&](int seed) {
    Caller c(index());
    const auto noise = [&](const char* name, size_t count) {
      Floats values(count);
      for (size_t i = 0; i < count; ++i)
        values[i] = std::sin(static_cast<float>(i * i % 997 + seed));
      return c.upload(name, values);
    };
    const cortado_binding x = noise("x", 4608);
    const cortado_binding w = noise("w", 576);
    const cortado_binding y = noise("y", 3200);
    c.run(c.compile(graph, "deterministic=1"), {x, w, y});
    Floats dw;
    for (int i = 0; i < 4; ++i) dw = c.run(shared, {x, {"dy", y.data, y.bytes}, noise("dw", 576)});
    return dw;
  };

  std::vector<Floats> results(kThreads);
  std::vector<std::thread> threads;
  std::latch all_failed(kThreads);
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, i] {
      EXPECT_STREQ(cortado_last_error(), "");
      cortado_problem* problem = nullptr;
      const std::string name = "thread" + std::to_string(i);
      const cortado_status status = cortado_problem_create(name.c_str(), &problem);
      all_failed.arrive_and_wait();
      results[i] = work(i);
      EXPECT_TRUE(refused(status, name));
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (int i = 0; i < kThreads; ++i) EXPECT_EQ(results[i], work(i)) << "thread " << i;
  EXPECT_NE(results[0], results[1]);
}

}  // namespace
