#include "framework/train/slips.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "data/sets/duplicates.hpp"
#include "framework/checkpoint/image_layers.hpp"
#include "framework/checkpoint/model.hpp"
#include "framework/config/net_text.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

bool has_lost_its_type(const Parameter& parameter) {
  const proto::FillerParameter& f = parameter.record->filler;
  return !f.has_type() &&
         (f.has_std() || f.has_mean() || f.has_min() || f.has_max() || f.has_variance_norm());
}

bool is_zero_by_default(Net& net, const Parameter& parameter) {
  const ParameterRecord& record = *parameter.record;
  return record.learns() && !record.filler.has_type() && !record.filler.has_value() &&
         std::ranges::all_of(net.read(parameter).values, [](float value) { return value == 0; });
}

// A filler that is left out, or has no type, gives zeros.
void warn_of_untyped_fillers(Net& net) {
  std::string first_place;
  std::vector<std::string> others;
  for (int i = 0; i < net.config().layer_size(); ++i) {
    const proto::LayerParameter& layer = net.config().layer(i);
    const std::vector<Parameter>& parameters = net.core().layers[i].parameters;
    const bool multiplies = layer.has_convolution_param() || layer.has_inner_product_param() ||
                            layer.has_recurrent_param();
    if (std::ranges::any_of(parameters, has_lost_its_type)) {
      log_warning(place_of(layer) +
                  ": a filler with no type is constant, and ignores std, mean, min, max and "
                  "variance_norm; give it a type, such as \"gaussian\"");
    } else if (multiplies && !parameters.empty() && is_zero_by_default(net, parameters[0])) {
      if (first_place.empty()) {
        first_place = place_of(layer);
      } else {
        others.push_back(layer.name());
      }
    }
  }
  if (first_place.empty()) return;
  log_warning(fmt::format(
      "{}: its weights{} start as zeros, which can keep a net from learning; add weight_filler {{ "
      "type: \"xavier\" }}, or the type \"constant\" if zeros are meant",
      first_place, others.empty() ? "" : ", and those of " + join(others, 8) + ","));
}

void warn_of_double_softmax(const proto::NetParameter& net) {
  std::map<std::string, const proto::LayerParameter*>
      softmax_of;  // by the blob that it has reached
  for (const proto::LayerParameter& layer : net.layer()) {
    const proto::LayerParameter* before =
        layer.bottom().empty() ? nullptr : softmax_of[layer.bottom(0)];
    if (before != nullptr && layer.type() == "SoftmaxWithLoss") {
      log_warning(fmt::format(
          "{}: SoftmaxWithLoss takes a softmax itself, and a second one keeps the loss from "
          "falling; give it \"{}\", without the Softmax layer \"{}\"",
          place_of(layer), before->bottom(0), before->name()));
    }
    const bool passes_on = layer.type() == "Reshape" || layer.type() == "Flatten" ||
                           layer.type() == "Split" || layer.type() == "Dropout" ||
                           layer.type() == "MergeViews";
    const bool softmax = layer.type() == "Softmax" && !layer.softmax_param().log();
    for (const std::string& top : layer.top())
      softmax_of[top] = softmax ? &layer : passes_on ? before : nullptr;
  }
}

void warn_of_unlike_phases(Run& run) {
  const Layers training = image_layers(run.net.core());
  Layers tests = run.test_nets.empty() ? describe_model(run.net.core()).image_layer() : Layers();
  for (const Net& net : run.test_nets) tests.MergeFrom(image_layers(net.core()));
  for (const proto::LayerParameter& layer : tests) {
    const proto::LayerParameter* trained = counterpart(layer, training);
    if (trained == nullptr) continue;
    const std::vector<std::string> differences =
        preparation_differences(layer, *trained, Preparation::values);
    if (differences.empty()) continue;
    log_warning(fmt::format(
        "{}: in TEST, layer \"{}\" prepares images unlike training, so tests and predictions "
        "will be off: {}. Give both phases the same",
        run.net.config().origin(), layer.name(), join(differences)));
  }
}

// A test on the very files of training is taken as meant. A vast set would take long to compare.
void warn_of_shared_photos(Run& run) {
  constexpr int64_t kMostFiles = 100000;
  constexpr size_t kMostNamed = 20;
  const data::Feed* training = run.net.core().feed();
  for (const Net& net : run.test_nets) {
    const data::Feed* test = net.core().feed();
    if (training == nullptr || test == nullptr ||
        training->epoch_size() + test->epoch_size() > kMostFiles)
      continue;
    std::vector<std::string> ours = training->files(), theirs = test->files();
    for (std::vector<std::string>* files : {&ours, &theirs}) std::erase(*files, "");  // records
    if (ours == theirs) continue;
    const std::vector<std::string> shared = data::shared_photos(ours, theirs);
    for (size_t i = 0; i < std::min(shared.size(), kMostNamed); ++i) log_warning(shared[i]);
    if (!shared.empty())
      log_warning(
          fmt::format("{} of the {} test images are trained on, so tests will flatter the net",
                      shared.size(), theirs.size()));
  }
}

void require_statistics(Net& net) {
  for (int i = 0; i < net.config().layer_size(); ++i) {
    const proto::LayerParameter& layer = net.config().layer(i);
    const bool frozen = net.core().layers[i].frozen;
    if (layer.type() != "BatchNorm" || !(frozen || layer.batch_norm_param().use_global_stats()))
      continue;
    const Array variance = net.read(net.core().layers[i].parameters[1]);
    require(std::ranges::any_of(variance.values, [](float value) { return value != 0; }),
            "{}: {}, but it has no statistics to use; load them with -weights, or {}",
            place_of(layer), frozen ? "it is frozen" : "use_global_stats is true",
            frozen ? "take it out of freeze" : "remove that field");
  }
}

}  // namespace

void check_for_slips(Run& run) {
  const proto::NetParameter& net = run.net.config();
  require_statistics(run.net);
  if (!run.trainer->pass().has_loss) {
    run.net.core().warn(
        net.layer_size() - 1,
        "the net ends here with no loss, so every gradient is 0; add a loss layer such as "
        "SoftmaxWithLoss, or give a top a loss_weight");
  }
  if (run.iteration == 0) warn_of_untyped_fillers(run.net);
  warn_of_double_softmax(net);
  warn_of_unlike_phases(run);
  warn_of_shared_photos(run);
}

}  // namespace cortado::framework
