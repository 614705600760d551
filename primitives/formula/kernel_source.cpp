// How threads and blocks share a region's elements.
#include "formula/kernel_source.hpp"

#include <algorithm>
#include <bit>

#include "formula/writer.hpp"
#include "runtime/numeric.hpp"

namespace cortado::pointwise {
namespace {

constexpr int kSmallBlock = 256;
constexpr int kLargeBlock = 512;

KernelSource generate_flat(const Region& problem) {
  const LoopNest nest(Pointwise{problem.outputs});
  Writer writer(problem, nest);
  // Enough loads in flight to fill the bus; a long formula or many operands bring their own.
  const int depth = nest.cursors.size() > 4 || nest.code.size() > 32 ? 1
                    : writer.width() >= 4                            ? 2
                                                                     : 4;
  KernelSource source = writer.finish("pointwise", kSmallBlock, depth);
  source.blocks = ceil_div(writer.steps(0, nest.kept), kSmallBlock * depth);
  return source;
}

// See region() in kernels.cuh.
struct Teams {
  int64_t threads, lanes, team, groups;

  // `row` is the vectors that lie side by side in memory, or 0 if they run along the terms.
  Teams(int64_t block, int64_t outputs, int64_t terms, int64_t row, const Device& device)
      : threads(block) {
    // Merging costs as much as several terms, so a thread takes as many as still fill the device.
    const int64_t each = std::clamp<int64_t>(
        outputs * terms / (int64_t{3} * kSmallBlock * device.processors), 4, 32);
    team = std::clamp<int64_t>(terms / each, 1, threads);
    if (row == 0) team = static_cast<int64_t>(std::bit_ceil<uint64_t>(team));
    lanes = threads / team;
    if (row > 0) {
      // A warp should read runs of memory. Wider ones would lengthen the last block's merge.
      const int64_t run = row < 24 ? row : round_up(ceil_div(row, ceil_div(row, 16)), 2);
      lanes = std::min(std::max(lanes, run), outputs);
      team = std::min(threads / lanes, std::max<int64_t>(terms, 1));
    }
    groups = ceil_div(outputs, lanes);
  }
};

}  // namespace

KernelSource generate(const Region& problem, const Device& device, bool may_split) {
  const LoopNest nest(problem);
  const auto reductions = std::ssize(problem.reductions);
  if (reductions == 0 && nest.reduced_count() == 1) return generate_flat(problem);
  Writer writer(problem, nest);
  const bool along_outputs = nest.vector_loop < nest.kept;
  const int64_t outputs = writer.steps(0, nest.kept);
  const int64_t terms = writer.steps(nest.kept, nest.loops());
  const int64_t row = along_outputs ? writer.steps(nest.kept - 1, nest.kept) : 0;

  // As many loads in flight as the registers allow.
  constexpr int kMostRegisters = 128;
  const int64_t totals = reductions * (along_outputs ? writer.width() : 1);
  const int64_t standing = 32 + writer.held_registers() + totals;
  if (reductions == 0 && standing > kMostRegisters) return generate_flat(problem);
  int depth = 4;
  while (depth > 1 && standing + int64_t{depth} * writer.input_registers() > kMostRegisters)
    --depth;
  const bool light = standing + int64_t{depth} * writer.input_registers() <= kMostRegisters / 2;

  // Few outputs get one wave of large blocks, so that there are few totals to merge.
  Teams teams(reductions == 0 || totals > 16 ? kSmallBlock : kLargeBlock, outputs, terms, row,
              device);
  const bool few = 4 * teams.groups <= device.processors;
  if (!few) teams = Teams(kSmallBlock, outputs, terms, row, device);
  const int64_t resident = (light ? 2 : 1) * (kLargeBlock / teams.threads);
  const int64_t wave = resident * device.processors;
  int64_t run = teams.team;
  int64_t splits = 1;
  if (reductions == 0) {
    // Two batches pay for what a thread holds.
    run *= int64_t{depth} * (outputs * terms >= 4 * wave * teams.threads * depth ? 2 : 1);
    splits = ceil_div(terms, run);
    run = round_up(ceil_div(terms, splits), teams.team);
  } else if (may_split) {
    const int64_t wanted = few ? wave / (light ? 2 : 1) / teams.groups : 3 * wave / teams.groups;
    splits = std::max<int64_t>(std::min(terms / ((few ? 4 : 16) * teams.team), wanted), 1);
  }

  int maxima = 0;
  for (int i = 0; i < reductions; ++i)
    maxima |= problem.reductions[i].reduction == Reduction::max ? 1 << i : 0;
  writer.constant("kAlongOutputs", along_outputs ? 1 : 0);
  writer.constant("kMaxima", maxima);
  writer.constant("kResident", kLargeBlock / teams.threads);
  writer.count("lanes", teams.lanes);
  writer.count("team", teams.team);
  writer.count("groups", teams.groups);
  writer.count("splits", splits);
  writer.count("run", run);
  KernelSource source = writer.finish("region", static_cast<int>(teams.threads), depth);
  source.blocks = teams.groups * splits;
  source.workspace_bytes = splits > 1 ? outputs * totals * splits * sizeof(float) : 0;
  source.efficiency *= std::min(
      static_cast<double>(source.blocks * teams.threads) / kSmallBlock / device.processors, 1.0);
  return source;
}

}  // namespace cortado::pointwise
