// The model that weights carry: making it from a net, and getting a net from it.
#pragma once

#include <string>
#include <vector>

#include "framework/config/overrides.hpp"
#include "framework/net/core.hpp"

namespace cortado::framework {

using Layers = google::protobuf::RepeatedPtrField<proto::LayerParameter>;

// Both phases of the net, with what its images and classes are like. `test` is the net that is
// tested beside it, if there is one.
proto::Model describe_model(const NetCore& net, const NetCore* test = nullptr);
// The net's layers of images, each with its `transform_param.trained`.
Layers image_layers(const NetCore& net);

// One phase of the model that `path` carries. With overrides, stages or a level, it is expanded
// anew.
proto::NetParameter carried_net(const proto::Model& model, const std::string& path,
                                const proto::NetState& state, Overrides& overrides);
// The values that the model's variables had in training.
proto::NetRecipe trained_variables(const proto::Model& model);

// The one of `candidates` that does this layer's job: it has the same top, or is the only one.
const proto::LayerParameter* counterpart(const proto::LayerParameter& layer,
                                         const Layers& candidates);
// Tells each of the net's layers of images what its counterpart's images were like.
void give_trained_images(proto::NetParameter& net, const Layers& trained);

enum class Preparation { values, all };  // the first leaves out sizes and crops
// How two layers differ in preparing images, such as "scale is 1, not 0.004".
std::vector<std::string> preparation_differences(const proto::LayerParameter& layer,
                                                 const proto::LayerParameter& other,
                                                 Preparation which);

}  // namespace cortado::framework
