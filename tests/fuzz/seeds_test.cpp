// The fuzz targets in an ordinary build.
#include <random>

#include "support/scratch.hpp"
#include "tests/fuzz/targets.hpp"

namespace cortado::fuzz {
namespace {

TEST(FuzzTargets, AcceptTheirSeedsAndRefuseSomeDamagedOnesWithAnError) {
  const test::ScratchFolder folder;
  std::mt19937 random(1);
  for (const auto& [name, target] : targets()) {
    SCOPED_TRACE(name);
    int refused = 0;
    for (const std::string& seed : target.seeds()) {
      EXPECT_NO_THROW(target.parse(seed)) << seed;
      for (int i = 0; i < 40; ++i) {
        std::string damaged = seed;
        damaged[random() % seed.size()] = static_cast<char>(random());
        if (i % 2 == 0) damaged.resize(random() % seed.size());
        try {
          target.parse(damaged);
        } catch (const Error&) {
          ++refused;
        }
      }
    }
    EXPECT_GT(refused, 0);
  }
}

}  // namespace
}  // namespace cortado::fuzz
