// Problem lines, the choice of an engine, and the cache that timing fills.
#include "cortado/plan.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "cortado/error.hpp"
#include "cortado/graph.hpp"
#include "cortado/pointwise.hpp"
#include "cortado/pool.hpp"
#include "plan/operation.hpp"
#include "runtime/cache_directory.hpp"
#include "runtime/recently_used.hpp"
#include "support/devices.hpp"

namespace cortado::test {
namespace {

namespace fs = std::filesystem;

// An operation whose cost model is wrong on purpose.
struct Nap {
  Tensor y = Tensor::packed(DataType::f32, {1});
  static inline int slow_runs = 0;

  static const Operation& operation() {
    const auto engine = [](const Nap& /*problem*/, const Device& /*device*/) {
      const Kernel slow = [](const Arguments& /*arguments*/) {
        ++slow_runs;
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      };
      const Kernel quick = [](const Arguments& arguments) {
        *static_cast<float*>(arguments.workspace) = 1;
      };
      return Offer{{{"slow", 1.0, 0, true, ready(slow)}, {"quick", 2.0, 64, false, ready(quick)}}};
    };
    static const Operation op = define<Nap>({
        .name = "nap",
        .fields = [](Nap& p, Fields& fields) { fields.output("y", p.y); },
        .validate = [](const Nap& /*problem*/) {},
        .engines = {{"sofa", DeviceKind::cpu, engine},
                    {"floor", DeviceKind::cpu,
                     [](const Nap&, const Device&) { return decline("too hard"); }}},
    });
    return op;
  }
};

std::string chosen(const PlanOptions& options) {
  return Plan(Nap{}, Device::cpu(), options).choice().name();
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

class Tuning : public testing::Test {
 protected:
  void SetUp() override {
    if (const char* old = std::getenv("CORTADO_CACHE_DIR")) previous_ = old;
    folder_ = testing::TempDir() + "cortado-cache-XXXXXX";
    setenv("CORTADO_CACHE_DIR", mkdtemp(folder_.data()), 1);
  }
  void TearDown() override {
    setenv("CORTADO_CACHE_DIR", previous_.c_str(), 1);
    fs::remove_all(folder_);
  }

  std::string folder_;
  std::string previous_;
};

TEST_F(Tuning, OverrulesTheModelOnceAndRemembers) {
  EXPECT_EQ(chosen({}), "sofa:slow");
  EXPECT_EQ(chosen({.tune = true}), "sofa:quick");
  Nap::slow_runs = 0;
  EXPECT_EQ(chosen({.tune = true}), "sofa:quick");
  EXPECT_EQ(Nap::slow_runs, 0);
  EXPECT_EQ(chosen({.workspace_limit = 0, .tune = true}), "sofa:slow");
  EXPECT_EQ(chosen({.deterministic = true, .tune = true}), "sofa:slow");
}

TEST_F(Tuning, ADamagedCacheIsIgnoredWithAWarning) {
  chosen({.tune = true});
  const fs::path entry = fs::directory_iterator(folder_ + "/tuning")->path();
  fs::resize_file(entry, fs::file_size(entry) - 3);
  testing::internal::CaptureStderr();
  EXPECT_EQ(chosen({.tune = true}), "sofa:quick");
  EXPECT_NE(testing::internal::GetCapturedStderr().find("damaged cache file"), std::string::npos);
}

TEST_F(Tuning, CacheFormatOneStaysReadable) {
  fs::create_directory(folder_ + "/tuning");
  std::ofstream(folder_ + "/tuning/af63dc4c8601ec8c") << "cortado-cache 1 1 089c4407b545986a\nab";
  EXPECT_EQ(read_cache("tuning", "a"), "b");
}

TEST_F(Tuning, TheCacheDropsWhatWasUnusedForLongest) {
  constexpr size_t kLimit = 256 << 10;
  const std::string value(8000, 'v');
  fs::create_directory(folder_ + "/kernels");
  std::ofstream(folder_ + "/kernels/notes.txt") << "a user's";
  std::ofstream(folder_ + "/kernels/0123456789abcdef.77.1") << "a killed writer's";
  write_cache("kernels", "often", value, kLimit);
  for (int i = 0; i < 200; ++i) {
    write_cache("kernels", std::to_string(i), value, kLimit);
    size_t bytes = 0;
    for (const fs::directory_entry& file : fs::directory_iterator(folder_ + "/kernels")) {
      bytes += file.file_size();
      fs::last_write_time(file, file.last_write_time() - std::chrono::seconds(10));
    }
    ASSERT_LE(bytes, kLimit);
    ASSERT_EQ(read_cache("kernels", "often"), value);
  }
  EXPECT_EQ(read_cache("kernels", "0"), std::nullopt);
  EXPECT_EQ(read_cache("kernels", "180"), value);
  EXPECT_TRUE(fs::exists(folder_ + "/kernels/notes.txt"));
  EXPECT_FALSE(fs::exists(folder_ + "/kernels/0123456789abcdef.77.1"));
}

TEST(RecentlyUsed, MakesAgainOnlyWhatWasUnusedForLongest) {
  RecentlyUsed<char, char> cache(2);
  std::string made;
  for (const char key : std::string("abacab")) {
    EXPECT_EQ(cache.get(key, [&] { return (made += key).back(); }), key);
  }
  EXPECT_EQ(made, "abcb");
}

// An operation whose best engine is let down by its library.
struct Trip {
  Tensor y = Tensor::packed(DataType::f32, {1});

  static const Operation& operation() {
    static const Operation op = define<Trip>({
        .name = "trip",
        .fields = [](Trip& p, Fields& fields) { fields.output("y", p.y); },
        .validate = [](const Trip& /*problem*/) {},
        .engines = {{"train", DeviceKind::cpu,
                     [](const Trip&, const Device&) {
                       return Offer{.declined = "snow", .failed = true};
                     }},
                    {"walk", DeviceKind::cpu,
                     [](const Trip&, const Device&) { return offer(1, [](const Arguments&) {}); }}},
    });
    return op;
  }
};

TEST(Plan, SaysOnceWhenAFailedLibraryLeavesASlowEngine) {
  const std::string warning = "walk may be far slower than train, which cannot run: snow";
  const Trip trip;
  testing::internal::CaptureStderr();
  for (int i = 0; i < 2; ++i) EXPECT_EQ(Plan(trip, Device::cpu()).choice().warning, warning);
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "warning: " + warning + " (first met in trip)\n");
  Graph graph;
  graph.external(trip.y);
  graph.add(trip);
  EXPECT_EQ(Executable(graph, Device::cpu()).steps()[0].notes, std::vector{warning});
}

TEST(Plan, RefusesAnOutputThatOverlapsAnotherOperand) {
  const Tensor whole = Tensor::packed(DataType::f32, {1, 1, 12});
  const Tensor x = whole.slice(2, 0, 8), y = Tensor::like(x);
  const PoolGeometry geometry{PoolMode::max, {3}, {1}, {1}};
  expect_invalid(PoolForward{x, x, {}, geometry}, "y is written, but overlaps x");
  expect_invalid(PoolForward{x, whole.slice(2, 4, 8), {}, geometry},
                 "y is written, but overlaps x");

  Stream stream(Device::cpu());
  alignas(16) float values[16] = {};
  const auto error_at = [&](const Problem& problem, int place) {
    return error_of([&] {
      Plan(problem, Device::cpu()).run({{x, values}, {y, values + place}}, nullptr, stream);
    });
  };
  EXPECT_NE(error_at(PoolForward{x, y, {}, geometry}, 0).find("overlaps x"), std::string::npos);
  EXPECT_EQ(error_at(PoolForward{x, y, {}, geometry}, 8), "no error");
  EXPECT_EQ(error_at(assign(y, x + 1), 0), "no error");
  EXPECT_NE(error_at(assign(y, x + 1), 4).find("overlaps in0"), std::string::npos);
}

TEST(Plan, SaysWhyEnginesDecline) {
  EXPECT_EQ(chosen({.engine = "sofa:quick"}), "sofa:quick");
  EXPECT_NE(error_of([] { chosen({.engine = "floor"}); }).find("floor: too hard"),
            std::string::npos);
  const std::vector<Choice> choices = list_choices(Nap{}, Device::cpu(), {.workspace_limit = 8});
  ASSERT_EQ(choices.size(), 3);
  EXPECT_EQ(choices[2].declined, "it needs 64 bytes of workspace, and the limit is 8");
}

TEST(Plan, ChecksWhatItIsGivenBeforeRunning) {
  const Nap nap;
  const Plan plan(nap, Device::cpu(), {.engine = "sofa:quick"});
  Stream stream(Device::cpu());
  alignas(16) float y = 0;
  EXPECT_EQ(error_of([&] { plan.run({}, &y, stream); }), "nap: y has no address; bind it");
  EXPECT_NE(error_of([&] { plan.run({{nap.y, &y}}, nullptr, stream); }).find("64 bytes"),
            std::string::npos);
  alignas(256) std::byte workspace[256];
  plan.run({{nap.y, &y}}, workspace, stream);
  EXPECT_NE(
      error_of([&] { plan.run({{nap.y, &y}}, workspace + 128, stream); }).find("aligned to 256"),
      std::string::npos);
}

TEST(ProblemLine, NamesWhatIsWrong) {
  const std::pair<const char*, const char*> cases[] = {
      {"conv", "no operation is called 'conv'"},
      {"conv_fprop strides=2", "no field 'strides'"},
      {"conv_fprop stride=two", "stride: 'two' is not an integer"},
      {"conv_fprop math=fast", "not one of exact, tf32"},
      {"conv_fprop x=f32[2] x=f32[2]", "given twice"},
      {"reduce y=f32[1] f=add(in0,1)", "in0, which is not given"},
      {"reduce y=f32[1] f=add(1)", "add takes 2 arguments"},
  };
  for (const auto& [line, words] : cases) {
    const std::string message = error_of([line = line] { Problem::parse(line); });
    EXPECT_NE(message.find(words), std::string::npos) << message;
  }
}

TEST(Verify, CatchesAWrongResult) {
  const Problem doubling = Problem::parse("reduce in0=f32[4] y=f32[1] f=in0 alpha=2");
  const Problem tripling = [&] {
    Problem changed = doubling;
    changed.as<Reduce>()->alpha = 3;
    return changed;
  }();
  verify::Trial trial({doubling, {{"in0", verify::listed({1})}}}, Device::cpu());
  EXPECT_EQ(trial.run(Plan(doubling, Device::cpu())), "");
  EXPECT_EQ(trial.run(Plan(tripling, Device::cpu())),
            "1 of 1 values of y are wrong; [0] is 12, not 8");
}

}  // namespace
}  // namespace cortado::test
