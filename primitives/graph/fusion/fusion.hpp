// The fusion rules. Each looks at one node and its neighbours, and returns true if it rewrote them.
// What matches no rule runs as it was recorded.
#pragma once

#include "graph/fusion/matching.hpp"
#include "ops/conv/fused.hpp"

namespace cortado {

// Makes each layer one launch, as any framework has it: a product with its bias, batch norm with
// its scale, and either with an activation that works in place.
void fuse_layers(Program& program);
// Then every other rule, in the order that lets each find what it needs.
void fuse_across_layers(Program& program);
// The rules for what recompute_to_fit() has added. They change no bit.
void fuse_recomputations(Program& program);
// Whether fuse_recomputations() is likely to absorb a recomputation of `original` that is made for
// `reader`.
bool recomputation_may_fuse(const Program& program, const Node& original, const Node& reader,
                            bool last_reader);

// outputs.cpp: pointwise work that follows a convolution, a matrix product or batch norm.
bool absorb_scale(Program& program, Node& node);
bool absorb_bias(Program& program, Node& node);
bool absorb_addend(Program& program, Node& node);
bool absorb_activation(Program& program, Node& node);
bool absorb_second_product(Program& program, Node& node);

// norms.cpp: batch norm with its neighbours.
bool absorb_scale_gradient(Program& program, Node& node);
bool fold_norm_into_filter(Program& program, Node& node);
bool normalize_after_pooling(Program& program, Node& node);
bool normalize_addend_in_convolution(Program& program, Node& node);
bool take_moments_in_convolution(Program& program, Node& node);
bool take_sums_in_data_gradient(Program& program, Node& node);
bool take_sums_in_weight_gradient(Program& program, Node& node);
bool normalize_in_self_product(Program& program, Node& node);

// additions.cpp: a sum of two tensors beside an operation that has no epilogue.
bool add_before_layer_norm(Program& program, Node& node);
bool add_after_layer_norm_gradient(Program& program, Node& node);
bool add_after_pooling_gradient(Program& program, Node& node);

// recomputations.cpp: batch norm that is run again to save memory.
bool trim_recomputation(Program& program, Node& node);
bool recompute_norm_in_weight_gradient(Program& program, Node& node);
bool recompute_norm_in_backward(Program& program, Node& node);

// expansions.cpp: a widening 1x1 convolution and its batch norm, forward and backward.
bool skip_expanded_output(Program& program, Node& node);

// activation_gradients.cpp: an activation's gradient.
bool activation_gradient_before_pooling(Program& program, Node& node);
bool activation_gradient_from_mask(Program& program, Node& node);

// filters.cpp: on the CPU, a frozen filter takes the form that its product reads fastest.
bool pack_frozen_filter(Program& program, Node& node);
// Any pass of a 3x3 layer whose filter changes takes Winograd's method, where that clearly pays.
bool use_winograd(Program& program, Node& node);

// copies.cpp: copies and concatenations.
bool write_copy_in_place(Program& program, Node& node);
// That, unless the copy can join the next one.
bool remove_copy(Program& program, Node& node);
bool take_moments_of_parts(Program& program, Node& node);

// dense_gradients.cpp: the batch norms of nested concatenations, backward. It sees the whole graph.
void sum_dense_gradients(Program& program);

// formulas.cpp: any formulas, with each other and with products.
// The node joins the pass that writes one of its inputs, which is then never stored.
bool merge_chain(Program& program, Node& node);
// The same, where that input is still stored for others.
bool merge_keeping_outputs(Program& program, Node& node);
// Either, where that pass is a convolution or a matrix product.
bool merge_into_epilogue(Program& program, Node& node);
// It joins a pass that reads the same tensor.
bool merge_siblings(Program& program, Node& node);
// Its result is never stored: each reader computes it, a convolution as its prologue.
bool compute_in_readers(Program& program, Node& node);
bool compute_norm_in_readers(Program& program, Node& node);
// Its result is dropped until its last reader, for which a pass that reads the same input writes it
// again: GELU's gradient, say, for the weight gradient of the layer after the GELU.
bool store_again_later(Program& program, Node& node);

// What one file of rules lends to another.

// g = activation_gradient(activation, y, dy)
struct ActivationGradient {
  Activation activation = Activation::none;
  Tensor y;
  Tensor dy;
  Tensor g;
};
std::optional<ActivationGradient> as_activation_gradient(const Node& node);

// The two as one, if the reader is a weight gradient that could normalise its own x.
std::optional<NormalizingConvBackwardFilter> normalizing(const BatchNormForward& norm,
                                                         const Node& reader);

}  // namespace cortado
