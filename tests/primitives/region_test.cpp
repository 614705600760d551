// Several assignments and reductions in one pass.
#include <future>

#include "cortado/error.hpp"
#include "cortado/pointwise.hpp"
#include "support/sampler.hpp"

namespace cortado::test {
namespace {

verify::Case random_region(uint64_t seed) {
  Sampler s(seed);
  const bool fast = !s.one_in(4);
  const DataType type = s.floating();
  const Dims sizes = {s.between(1, 40), s.pick({3, 8, 24, 40, 264}), s.between(1, 20),
                      s.between(1, 12)};
  const auto small = [&](bool by_sample) { return Dims{by_sample ? sizes[0] : 1, sizes[1], 1, 1}; };
  const Tensor x = s.layout(fast, type, sizes), other = s.layout(fast, type, sizes);
  const Tensor gate = Tensor::channels_last(type, small(true));
  const Tensor mean = Tensor::packed(DataType::f32, small(false));
  const Expression value = (x - mean) * (s.one_in(2) ? gate * 2 : formula::abs(mean));
  Region region;
  for (int64_t i = s.between(0, 2); i > 0; --i)
    region.outputs.push_back({s.layout(fast, type, sizes), value + static_cast<double>(i) * other});
  const Dims totals = s.one_in(5) ? Dims{sizes[0], 1, 1, sizes[3]} : small(s.one_in(2));
  for (int64_t i = s.between(region.outputs.empty() ? 1 : 0, 4); i > 0; --i) {
    region.reductions.push_back({Tensor::packed(DataType::f32, totals),
                                 i % 2 == 0 ? value : value * other,
                                 s.one_in(4) ? Reduction::max : Reduction::sum,
                                 s.pick({1.0F, 0.5F}), s.pick({0.0F, 1.0F})});
  }
  return {region, {{"*", verify::integers(-2, 2)}}, 0, seed};
}

class Regions : public OnEachDevice {};
CORTADO_ON_EACH_DEVICE(Regions);

TEST_P(Regions, RandomProblems) {
  std::vector<std::future<std::vector<std::string>>> checks;  // kernels are compiled side by side
  checks.reserve(24);
  for (uint64_t seed = 0; seed < 24; ++seed) {
    checks.push_back(std::async(
        device().is_cuda() ? std::launch::async : std::launch::deferred,
        [seed, on = device()] { return verify::check_all_engines(random_region(seed), on); }));
  }
  for (auto& check : checks) {
    for (const std::string& fault : check.get()) ADD_FAILURE() << fault;
  }
}

TEST(Region, IsItsOwnLine) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const std::string line = random_region(seed).problem.to_string();
    EXPECT_EQ(Problem::parse(line).to_string(), line);
  }
}

TEST(Region, RefusesPartsOfOtherSizes) {
  const Tensor x = Tensor::packed(DataType::f32, {4, 6});
  const Tensor rows = Tensor::packed(DataType::f32, {4, 1}),
               columns = Tensor::packed(DataType::f32, {1, 6});
  for (const Region& region : {Region{}, Region{.reductions = {{rows, x}, {columns, x}}},
                               Region{{{Tensor::like(x), x}}, {{Tensor::like(rows), rows}}},
                               Region{{{Tensor::like(x), x + rows}}, {{rows, x}}}}) {
    EXPECT_THROW(Problem(region).validate(), Error);
  }
}

}  // namespace
}  // namespace cortado::test
