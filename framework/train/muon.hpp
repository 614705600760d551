// Muon, by Keller Jordan and others: each matrix steps along the orthogonal matrix that is nearest
// to its Nesterov momentum. It is made of formulas and matrix products, which join the step's
// graph.
#pragma once

#include "cortado/optimizer.hpp"
#include "framework/net/context.hpp"

namespace cortado::framework {

// Whether a parameter is left as it is in this step, given the `skip` that holds for all.
Expression rests(int64_t learning_steps, const Update& common);

// Records the update of these parameters. `common` has the flat buffers, the rate, the decay, the
// gradients' scale and `skip`; the momentum is kept in its `history`.
void record_muon(Graph& graph, const RunContext& context, const proto::MuonParameter& settings,
                 const Update& common, const std::vector<const ParameterRecord*>& records);

}  // namespace cortado::framework
