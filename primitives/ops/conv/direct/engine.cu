// The direct engine: sends each kind of thin layer to its kernels.
#include "ops/conv/direct/direct.hpp"
#include "ops/conv/direct/plane.cuh"
#include "ops/conv/engines.hpp"
#include "ops/conv/lines.cuh"

namespace cortado::conv {

Offer direct_engine(const FusedTask& task, const Device& device) {
  if (std::string obstacle = LineMap::obstacle(task); !obstacle.empty()) return decline(obstacle);
  const ConvShape& shape = task.shape;
  const std::string unfit = obstacle_to_target_writer(task);
  if (shape.group_c() == 1 && shape.group_k() == 1) {
    Offer tiled = direct::offer_depthwise_tiles(task, device);
    if (!unfit.empty()) return tiled;
    Offer result = direct::offer_depthwise(task, device);
    for (Candidate& candidate : tiled.candidates) result.candidates.push_back(std::move(candidate));
    return result;
  }
  const bool is_stem_forward = shape.groups == 1 && task.pass == ConvPass::fprop;
  if (!unfit.empty() && !is_stem_forward) return decline(unfit);
  if (shape.groups == 1 && shape.c > direct::kMostStemChannels) {
    return decline("neither a stem of 1 to 4 channels nor grouped");
  }
  if (const std::string why = obstacle_to_mma(device, task.x.type); !why.empty())
    return decline(why);
  if (task.x.type == DataType::f32 && task.math != Math::tf32) {
    return decline("f32 stems and small groups need math=tf32");
  }
  if (shape.groups > 1) return direct::offer_grouped(task, device);
  return task.pass == ConvPass::dgrad ? direct::offer_stem_dgrad(task, device)
                                      : direct::offer_stem(task, device);
}

}  // namespace cortado::conv
