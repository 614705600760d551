// The memory planner's parts against plain versions of themselves, and its growth.
#include <algorithm>
#include <ctime>

#include "graph/memory/packing.hpp"
#include "graph/memory/timeline.hpp"
#include "primitives/graph/toy_net.hpp"
#include "runtime/numeric.hpp"

namespace cortado::test {
namespace {

TEST(Packing, TakesTheLowestOffsetThatIsFree) {
  Sampler s(1);
  for (int trial = 0; trial < 50; ++trial) {
    std::vector<Placement> placements(s.between(0, 60));
    size_t bytes = 20000;  // falling, so they are placed in this order
    for (Placement& placement : placements) {
      placement.bytes = bytes -= s.between(1, 300);
      placement.first_step = static_cast<int>(s.between(0, trial));
      placement.last_step = placement.first_step + static_cast<int>(s.between(0, trial / 3));
    }
    const size_t total = pack(placements);
    size_t highest = 0;
    for (auto next = placements.begin(); next != placements.end(); ++next) {
      size_t offset = 0;
      const auto is_in_the_way = [&](const Placement& other) {
        return other.first_step <= next->last_step && next->first_step <= other.last_step &&
               other.offset < offset + next->bytes && offset < other.offset + other.bytes;
      };
      while (std::any_of(placements.begin(), next, is_in_the_way)) offset += kMemoryAlignment;
      ASSERT_EQ(next->offset, offset);
      highest = std::max(highest, offset + round_up(next->bytes, kMemoryAlignment));
    }
    EXPECT_EQ(total, highest);
  }
}

// Runs the whole program, and counts the bytes of each copy from its making to its last read.
std::pair<size_t, double> peak_and_seconds(const std::vector<Timeline::Work>& nodes,
                                           const std::vector<Timeline::Value>& values,
                                           const Timeline& timeline) {
  std::vector<size_t> live;       // by step
  std::map<int, size_t> counted;  // by value: up to which step its latest copy is in `live`
  std::set<int> remade;
  double seconds = 0;
  const auto run = [&](const auto& self, int node, int turn) -> void {
    for (const int v : nodes[node].reads) {
      if (timeline.is_gone(v, turn) && !remade.contains(v)) self(self, values[v].writer, turn);
    }
    live.push_back(nodes[node].workspace_bytes);
    seconds += node == turn ? 0 : nodes[node].recompute_seconds;
    for (const int v : nodes[node].reads) {
      while (counted[v] < live.size()) live[counted[v]++] += values[v].bytes;
    }
    for (const int v : nodes[node].writes) {
      live.back() += values[v].bytes;
      if (timeline.is_gone(v, turn)) remade.insert(v);
      if (node == turn || timeline.is_gone(v, turn)) counted[v] = live.size();
    }
  };
  for (int node = 0; node < std::ssize(nodes); ++node) run(run, node, node);
  return {std::ranges::max(live), seconds};
}

TEST(Timeline, FollowsEachChangeAsAWholeRunWould) {
  Sampler s(2);
  for (int trial = 0; trial < 40; ++trial) {
    std::vector<Timeline::Work> nodes(30);
    std::vector<Timeline::Value> values;
    for (int number = 0; Timeline::Work & node : nodes) {
      std::set<int> reads;
      for (int i = 0; i < 3 && !values.empty(); ++i) {
        const int v = static_cast<int>(s.between(0, std::ssize(values) - 1));
        reads.insert(v);
        if (s.one_in(3)) values[v].last_kept = number;
      }
      node = {{reads.begin(), reads.end()},
              {},
              static_cast<size_t>(s.between(0, 50)),
              1.0 + number,
              30};
      for (int64_t i = s.between(1, 2); i > 0; --i) {
        node.writes.push_back(static_cast<int>(values.size()));
        values.push_back({static_cast<size_t>(s.between(1, 100)), false, number, number});
      }
      ++number;
    }
    Timeline timeline(nodes, values);
    for (int change = 0; change < 100; ++change) {
      const int v = static_cast<int>(s.between(0, std::ssize(values) - 1));
      timeline.set_dropped(v, !timeline.is_dropped(v));
      ASSERT_EQ(std::pair(timeline.peak(), timeline.added_seconds()),
                peak_and_seconds(nodes, values, timeline));
    }
  }
}

TEST(Graph, PlanningUnderALimitGrowsWithTheNet) {
  const auto seconds_for = [](int blocks) {
    ToyNet net(DataType::f32, {16, 8, 8, 8}, 1);
    Tensor x = net.input();
    for (int i = 0; i < blocks; ++i) x = net.activate(net.norm(net.conv(x, 8, 1)));
    net.finish(x);
    const size_t limit = blocks * x.bytes() * 5 / 4;  // of a little over two tensors a block
    const std::clock_t start = std::clock();
    EXPECT_LE(Executable(net.graph(), Device::cpu(), {.arena_limit = limit}).arena_bytes(), limit);
    return static_cast<double>(std::clock() - start);
  };
  // Halfway between linear and quadratic growth, on a logarithmic scale.
  EXPECT_LT(seconds_for(400), 32 * seconds_for(40));
}

}  // namespace
}  // namespace cortado::test
