#include "framework/onnx/export/deployed.hpp"

#include <algorithm>

#include "framework/infer/head.hpp"
#include "framework/net/recording/image_source.hpp"
#include "framework/net/recording/recorder.hpp"

namespace cortado::framework::onnx {
namespace {

using proto::LayerParameter;

// What turns a loss's first bottom into answers takes the loss's place.
void replace_loss(const proto::NetParameter& config, LayerParameter& layer,
                  const std::string& type) {
  layer.set_type(type);
  layer.mutable_bottom()->DeleteSubrange(1, layer.bottom_size() - 1);
  layer.clear_top();
  layer.add_top("probabilities");
  while (std::ranges::count_if(config.layer(), [&](const LayerParameter& other) {
           return std::ranges::count(other.top(), layer.top(0)) > 0;
         }) > 1)
    layer.set_top(0, layer.top(0) + "_");
  layer.clear_loss_weight();
  layer.clear_propagate_down();
}

bool judges(const LayerParameter& layer) {
  return find_layer_type(layer.type()).traits.loss || layer.type() == "Accuracy" ||
         std::ranges::any_of(layer.loss_weight(), [](float weight) { return weight != 0; });
}

// A net that scores classes gives their probabilities. Another with losses gives what those
// compare with their targets, and one with none gives the tops that nothing reads. A net
// for numbers gives those of `predict` alone, and not also a standardised form that it learns by.
void choose_outputs(Deployed& part, bool numbers) {
  proto::NetParameter& config = part.config;
  Wiring& wiring = part.wiring;
  std::vector<Write>& outputs = part.outputs;
  if (const std::optional<int> scoring = scoring_layer(config, /*labelled=*/true)) {
    LayerParameter& layer = *config.mutable_layer(*scoring);
    if (layer.type() == "Accuracy")
      layer.mutable_softmax_param()->set_axis(layer.accuracy_param().axis());
    const auto written = std::find_if(std::make_reverse_iterator(config.layer().begin() + *scoring),
                                      config.layer().rend(), [&](const LayerParameter& other) {
                                        return std::ranges::count(other.top(), layer.bottom(0)) > 0;
                                      });
    const bool has_softmax = written->type() == "Softmax" && !written->softmax_param().log();
    replace_loss(config, layer, has_softmax ? "Split" : "Softmax");
    outputs = {{*scoring, 0}};
  }
  const bool classifies = !outputs.empty();
  const std::optional<Head> head = labelled_head(config);
  wiring = Wiring(config, config.layer_size());
  std::set<Write> unread;
  for (int i = 0; i < config.layer_size(); ++i) {
    LayerParameter& layer = *config.mutable_layer(i);
    std::vector<Write>& read = wiring.bottoms[i];
    if (layer.type() == "SigmoidCrossEntropyLoss" && !classifies) {
      replace_loss(config, layer, "Sigmoid");
      read.resize(1);
      outputs.emplace_back(i, 0);
    }
    for (const Write& bottom : read) unread.erase(bottom);
    // A loss may have its targets first.
    const size_t first = head && read.size() == 2 && layer.bottom(0) == head->labels ? 1 : 0;
    const size_t end = std::min(layer.type() == "ContrastiveLoss" ? 2 : first + 1, read.size());
    const bool answers = numbers && head ? i == head->end : judges(layer);
    for (size_t j = first; j < end && !classifies && answers; ++j) {
      if (std::ranges::count(outputs, read[j]) == 0) outputs.push_back(read[j]);
    }
    for (int j = 0; j < layer.top_size() && layer.type() != "Input"; ++j) unread.emplace(i, j);
  }
  if (outputs.empty()) outputs.assign(unread.begin(), unread.end());
  require(!outputs.empty(), "{}: the net computes nothing to export", config.origin());
  wiring.need(outputs);
}

}  // namespace

Deployed deployed_part(Net& net) {
  Deployed part{net.config()};
  const std::map<std::string, Dims>& sizes = net.core().first_sizes;
  const std::vector<LayerState>& states = net.core().layers;
  for (int i = 0; i < part.config.layer_size(); ++i) {
    LayerParameter& layer = *part.config.mutable_layer(i);
    if (!states[i].feed) continue;
    if (reads_images(layer)) {
      part.images[i] = layer;
      *part.images[i].mutable_transform_param()->mutable_trained() = states[i].images;
    }
    LayerParameter input;
    input.set_type("Input");
    input.set_name(layer.name());
    *input.mutable_top() = layer.top();
    for (const std::string& top : layer.top())
      input.mutable_input_param()->add_shape()->mutable_dim()->Add(sizes.at(top).begin(),
                                                                   sizes.at(top).end());
    layer = input;
  }
  choose_outputs(part, net.core().classes.task() == proto::SourceParameter::NUMBERS);
  return part;
}

}  // namespace cortado::framework::onnx
