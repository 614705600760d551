// A solver's validation_share. It is noted in the training layer's `trained`, and so reaches the
// test nets, and travels with the weights.
#pragma once

#include "data/formats/dataset.hpp"
#include "framework/config/solver_config.hpp"
#include "framework/proto/model.pb.h"

namespace cortado::framework {

class NetCore;

// Makes that note, if the solver has a share. Throws if its nets cannot take one.
void plan_held_out_share(SolverConfig& config);
// For resuming: throws unless the weights were trained with the solver's share.
void require_same_share(const proto::SolverParameter& settings, const proto::Model& model);
// And warns if the net's data now gives another share than the weights' did.
void warn_of_other_share(const NetCore& net, const proto::Model& model);

// Whether the layer reads one side of the training source.
bool reads_a_share(const proto::LayerParameter& layer, bool training);
proto::LayerParameter with_training_source(proto::LayerParameter layer);
// Training notes in `held_out` which images it leaves, and a test throws unless it gets the same.
std::unique_ptr<data::Dataset> share_of(std::unique_ptr<data::Dataset> whole,
                                        proto::TrainedImages::HeldOut& held_out, bool training);
// For a test that reads a share: its whole set lies at `source` now.
void move_shared_source(proto::LayerParameter& layer, const std::string& source);
// For the same: whether `source` is known to be that set, wherever it lies.
bool is_shared_source(proto::LayerParameter layer, const std::string& source);

}  // namespace cortado::framework
