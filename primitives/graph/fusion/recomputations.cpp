// Under a memory limit, batch norm's output is the first thing to be dropped and made again. These
// rules move that recomputation into a kernel that can do it on the way. None of them changes a
// bit.
#include "graph/fusion/fusion.hpp"
#include "ops/conv/fused.hpp"
#include "ops/norm/recomputing.hpp"

namespace cortado {
namespace {

const BatchNormForward* recomputed_norm(const Node& node) {
  const auto* norm = node.as<BatchNormForward>();
  return norm != nullptr && node.recomputed && !norm->addend ? norm : nullptr;
}

}  // namespace

// The conditions of the last two rules here, as far as they are known before there is a
// recomputation.
bool recomputation_may_fuse(const Program& program, const Node& original, const Node& reader,
                            bool last_reader) {
  const auto* both = original.as<NormalizingConvBackwardFilter>();
  const auto* norm = both != nullptr ? &both->norm : original.as<BatchNormForward>();
  return norm != nullptr && !norm->addend && program.device().is_cuda() &&
         (reader.as<FusedConvBackwardFilter>() != nullptr ||
          (reader.as<ConvBackwardFilter>() != nullptr && last_reader));
}

// A recomputation writes all that the original did, wanted or not.
bool trim_recomputation(Program& program, Node& node) {
  if (!node.recomputed) return false;
  const auto is_unread = [&](const Tensor& tensor) {
    return tensor && program.read_only_by(tensor, {});
  };
  BatchNormForward trimmed;
  if (const auto* both = node.as<NormalizingConvBackwardFilter>();
      both != nullptr && is_unread(both->dw) && is_unread(both->dshift)) {
    trimmed = both->norm;
  } else if (const auto* norm = node.as<BatchNormForward>();
             norm != nullptr && is_unread(norm->mask)) {
    trimmed = *norm;
    trimmed.mask = {};
  } else {
    return false;
  }
  program.edit(node, trimmed);
  return true;
}

// Only where the weight gradient keeps its configuration, and so the order of its sums.
bool recompute_norm_in_weight_gradient(Program& program, Node& node) {
  const BatchNormForward* norm = recomputed_norm(node);
  if (norm == nullptr || program.options().plan.tune) return false;
  for (Node* reader : program.readers(norm->y)) {
    const auto fused = normalizing(*norm, *reader);
    if (!fused || !fused->dy) continue;
    return program.estimate(*fused, reader->labels).name() == program.estimate(*reader).name() &&
           program.replace({reader, &node}, {*fused},
                           "the recomputation of its input's batch norm");
  }
  return false;
}

// What needs the recomputed y, a weight gradient as a rule, moves behind batch norm's backward
// pass.
bool recompute_norm_in_backward(Program& program, Node& node) {
  const BatchNormForward* forward = recomputed_norm(node);
  if (forward == nullptr || forward->mask) return false;
  for (Node* reader : program.readers(forward->x)) {
    const auto* backward = reader->as<BatchNormBackward>();
    if (backward == nullptr || backward->x != forward->x || backward->mean != forward->mean ||
        backward->variance != forward->variance || backward->epsilon != forward->epsilon ||
        backward->scale != forward->scale) {
      continue;
    }
    return program.replace(
        {reader, &node},
        {RecomputingNormBackward{*backward, forward->y, forward->shift, forward->activation}},
        "the recomputation of its forward pass");
  }
  return false;
}

}  // namespace cortado
