#include "graph/fusion/fusion.hpp"

#include <ranges>

#include "graph/passes/canonical.hpp"

namespace cortado {
namespace {

using Rule = bool (*)(Program&, Node&);

void apply_until_stable(Program& program, std::initializer_list<Rule> rules) {
  program.mark_frozen_nodes();  // a rule that edits or inserts nodes leaves the marks stale
  for (bool changed = true; changed;) {
    changed = false;
    for (const Rule rule : rules) {
      for (Node* node : program.nodes()) {
        if (node->position >= 0) changed |= rule(program, *node);
      }
    }
  }
  program.drop_dead_nodes();
}

}  // namespace

void fuse_layers(Program& program) {
  make_canonical(program);
  // Scale's gradient reads the normalised tensor. Until that is rewritten, the tensor must be
  // stored.
  apply_until_stable(program, {absorb_scale_gradient});
  apply_until_stable(program,
                     {absorb_scale, absorb_bias, absorb_addend, absorb_activation, split_stages});
}

void fuse_across_layers(Program& program) {
  // Last to first, which is the order of the backward pass.
  for (const Nodes nodes = program.nodes(); Node * node : std::views::reverse(nodes)) {
    if (node->position >= 0) skip_expanded_output(program, *node);
  }
  apply_until_stable(program, {fold_norm_into_filter, activation_gradient_before_pooling});
  apply_until_stable(program, {normalize_after_pooling});
  // Before a mask ties batch norm to its own kernel.
  apply_until_stable(program, {compute_norm_in_readers, take_moments_of_parts});
  apply_until_stable(program, {activation_gradient_from_mask});
  apply_until_stable(program, {take_sums_in_weight_gradient, normalize_in_self_product});
  apply_until_stable(program, {take_moments_in_convolution, take_sums_in_data_gradient});
  apply_until_stable(program, {absorb_second_product, normalize_addend_in_convolution});
  // The general rules come last, because those above know only formulas of one step. Those that
  // leave a tensor unstored come before those that only save a read of it.
  apply_until_stable(program, {remove_copy});
  if (program.device().is_cuda()) sum_dense_gradients(program);
  apply_until_stable(program, {add_before_layer_norm, add_after_layer_norm_gradient});
  apply_until_stable(program, {merge_chain, compute_in_readers});
  if (program.device().is_cuda()) apply_until_stable(program, {store_again_later});
  apply_until_stable(program, {merge_into_epilogue});
  apply_until_stable(program, {merge_keeping_outputs, merge_siblings, merge_into_epilogue});
  apply_until_stable(program, {take_moments_in_convolution, add_after_pooling_gradient});
  if (!program.device().is_cuda()) apply_until_stable(program, {pack_frozen_filter, use_winograd});
}

void fuse_recomputations(Program& program) {
  apply_until_stable(program, {trim_recomputation});
  apply_until_stable(program, {recompute_norm_in_weight_gradient, recompute_norm_in_backward});
}

}  // namespace cortado
