#include "framework/fit/configs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "framework/config/net_text.hpp"
#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/quoting.hpp"
#include "framework/spelling.hpp"
#include "framework/zoo/pretrained.hpp"

namespace cortado::framework {
namespace {

using data::Task;

// As a string of a prototxt.
std::string literal(const std::string& text) {
  require(text.find("${") == std::string::npos,
          "\"{}\" holds ${{, which a config would read as a variable; rename it", text);
  proto::ImageDataParameter field;
  field.add_file(text);
  return message_text(field, /*one_line=*/true).substr(std::string("file: ").size());
}

std::string layer_lines(const Body& body, size_t first, size_t end) {
  std::string text;
  for (size_t i = first; i < end; ++i) {
    proto::LayerParameter layer = body.layers[i];
    layer.clear_origin();
    text += "layer { " + message_text(layer, /*one_line=*/true) + " }\n";
  }
  return text;
}

std::string augmentation_fields(const Recipe& r) {
  const Task task = r.set.task;
  const bool strong = r.augment == "strong";
  std::string text = r.mirror ? " mirror: true" : "";
  if (r.augment == "none") return text;
  if (task == Task::numbers)
    return text + (strong ? " brightness: 0.3 contrast: 0.3 erase: 0.25"
                          : " brightness: 0.1 contrast: 0.1");
  // A small crop could lose what a tag names.
  const double min_area = task == Task::tags ? 0.7 : strong ? 0.25 : 0.5;
  return text + fmt::format(" min_area: {}{}", min_area,
                            strong ? " trivial_augment: true erase: 0.25" : "");
}

std::string data_layer_text(const Recipe& r, bool training) {
  const bool whole = r.set.task == Task::numbers;
  std::string labels = "task: " + proto::SourceParameter::Task_Name(to_proto(r.set.task));
  for (const std::string& column : r.labelling.columns) labels += " column: " + literal(column);
  if (r.set.task == Task::masks) labels += fmt::format(" ignore_value: {}", r.set.ignored_value);
  if (r.set.numbers_are_names) labels += " numbers_are_names: true";
  if (training && r.balance) labels += " balance: true";
  const std::string source = training ? "source: $train_data batch_size: $batch shuffle: true"
                                      : "source: $test_data batch_size: $batch";
  return fmt::format(
      R"(layer {{
  name: "data" type: "{type}" top: {top} top: "{label}"
  include {{ phase: {phase} }}
  {source}
  source_param {{ {labels} }}
  transform_param {{
    {pixels}{geometry}{augmentation}{skip}
  }}
}}
)",
      fmt::arg("type", whole ? "ImageData" : "Data"), fmt::arg("top", literal(r.body.input)),
      fmt::arg("label", kFitLabels), fmt::arg("phase", training ? "TRAIN" : "TEST"),
      fmt::arg("source", whole ? fmt::format("image_data_param {{\n    {}\n    new_height: {} "
                                             "new_width: {} antialias: true is_color: {}\n  }}",
                                             source, r.height, r.width, !r.body.grey)
                               : fmt::format("data_param {{ {} }}", source)),
      fmt::arg("labels", labels),
      fmt::arg("pixels", message_text(r.body.pixels, /*one_line=*/true)),
      fmt::arg("geometry",
               whole ? ""
                     : fmt::format("\n    force_{}: true resize: $resize crop_size: $size",
                                   r.body.grey ? "gray" : "color")),
      fmt::arg("augmentation", training ? augmentation_fields(r) : ""),
      fmt::arg("skip", r.skip_damaged ? " skip_damaged: true" : ""));
}

// A Scale layer that does not learn.
std::string fixed_scale(const std::string& name, const std::string& bottom,
                        const std::vector<double>& scales, const std::vector<double>& shifts) {
  return fmt::format(
      R"(layer {{
  name: "{0}" type: "Scale" bottom: {1} top: "{0}" scale_param {{ bias_term: true }}
  param {{ lr_mult: 0 }} blobs {{ shape {{ dim: {2} }} data: [{3:.9g}] }}
  param {{ lr_mult: 0 }} blobs {{ shape {{ dim: {2} }} data: [{4:.9g}] }}
}}
)",
      name, bottom, scales.size(), fmt::join(scales, ", "), fmt::join(shifts, ", "));
}

std::string number_layers(const Recipe& r, const std::string& scores) {
  std::vector<double> deviations = r.set.deviations, gains, shifts;
  for (size_t i = 0; i < deviations.size(); ++i) {
    if (deviations[i] == 0) deviations[i] = 1;
    gains.push_back(1 / deviations[i]);
    shifts.push_back(-r.set.means[i] / deviations[i]);
  }
  // The weights of an earlier fit must not bring their own units along.
  const std::string name = r.body.layers[r.body.head].name();
  const std::string numbers = name + ".numbers", standard = name + ".standard";
  return "# The net learns numbers of mean 0 and deviation 1. This gives them the data's units.\n" +
         fixed_scale(numbers, scores, deviations, r.set.means) +
         fmt::format(R"(layer {{
  name: "squared_error" type: "EuclideanLoss" bottom: "{}" bottom: "{}" top: "squared_error"
  loss_weight: 0
}}
)",
                     numbers, kFitLabels) +
         fixed_scale(standard, literal(kFitLabels), gains, shifts) +
         fmt::format(R"net(layer {{
  name: "loss" type: "Formula" bottom: {} bottom: "{}" top: "loss" loss_weight: 1
  formula_param {{ formula: "(x0 - x1) * (x0 - x1)" total: MEAN }}
}}
)net",
                     scores, standard);
}

std::string loss_layers(const Recipe& r) {
  const std::string scores = literal(r.body.scores);
  const auto scoring = [&](const char* name, const char* type, const std::string& settings) {
    return fmt::format(
        "layer {{\n  name: \"{0}\" type: \"{1}\" bottom: {2} bottom: \"{3}\" top: \"{0}\"\n{4}}}\n",
        name, type, scores, kFitLabels, settings.empty() ? "" : "  " + settings + "\n");
  };
  const std::string ignoring =
      fmt::format("loss_param {{ ignore_label: {} }}", data::kIgnoredLabel);
  switch (r.set.task) {
    case Task::classes:
      return "# Smoothing keeps the net from growing too sure of a few images.\n" +
             scoring("loss", "SoftmaxWithLoss", "loss_param { label_smoothing: 0.1 }") +
             scoring("accuracy", "Accuracy", "include { phase: TEST }");
    case Task::tags: return scoring("loss", "SigmoidCrossEntropyLoss", "");
    case Task::numbers: return number_layers(r, scores);
    case Task::masks:
      return "# Dice counts each class alike, however few pixels it has.\n" +
             scoring("dice_loss", "DiceLoss", ignoring) +
             scoring("loss", "SoftmaxWithLoss", ignoring);
  }
  return "";
}

std::string net_file(const Recipe& r) {
  const data::Survey& set = r.set;
  // Crops show training its objects larger, so a test must come closer too.
  const int64_t resize =
      set.task == Task::classes && r.augment != "none" ? r.height * 10 / 9 : r.height;
  return fmt::format(
      R"(# Written by `cortado fit` for {found}
# The data's fingerprint is {fingerprint:016x}.
name: {name}
precision: "{precision}"
variables {{
  train_data: {train}
  test_data: {test}{held_out}
  batch: {batch}{size}
}}

{training}{testing}
# {model} without its last layer.
import: "body.prototxt"

# The new last layer. No weights have its name, so it starts afresh.
{head}
{losses})",
      fmt::arg("found", printable(r.found())), fmt::arg("fingerprint", set.fingerprint),
      fmt::arg("name", literal(std::filesystem::path(r.body.name).stem())),
      fmt::arg("precision", r.precision), fmt::arg("train", literal(set.training.source)),
      fmt::arg("test",
               literal(r.validation_share > 0 ? set.training.source : set.validation->source)),
      fmt::arg("held_out", r.validation_share > 0 ? "  # the share that the solver holds out" : ""),
      fmt::arg("batch", r.batch),
      fmt::arg("size", set.task == Task::numbers
                           ? ""
                           : fmt::format("\n  size: {}\n  resize: {}", r.height, resize)),
      fmt::arg("training", data_layer_text(r, true)),
      fmt::arg("testing", data_layer_text(r, false)), fmt::arg("model", printable(r.body.name)),
      fmt::arg("head", layer_lines(r.body, r.body.head, r.body.layers.size())),
      fmt::arg("losses", loss_layers(r)));
}

std::string learning_fields(const Recipe& r) {
  const bool sgd = r.optimizer == "SGD";
  std::string text = fmt::format("type: \"{}\"\n{}base_lr: {:g}\nweight_decay: {}\n", r.optimizer,
                                 sgd ? "momentum: 0.9\n" : "", r.rate, sgd ? 0.0001 : 0.01);
  text += "param_group { only: \"vectors\" decay_mult: 0 }\n";
  if (!r.body.fresh.empty()) {
    text += "# The layers that start afresh learn faster.\nparam_group {\n";
    for (std::string name : r.body.fresh) {
      std::ranges::replace(name, ',', '?');  // a comma would part the pattern
      text += "  layer: " + literal(name) + "\n";
    }
    text += fmt::format("  lr_mult: {:g}\n}}\n", r.fresh_rate_mult);
  }
  text += r.schedule == "cosine"   ? "lr_policy: \"cosine\"\n"
          : r.schedule == "linear" ? "lr_policy: \"poly\"\npower: 1\n"
                                   : "lr_policy: \"fixed\"\n";
  // A short run that starts at its full rate undoes what the pretrained layers know.
  const int warmup = r.epochs > 1 ? std::clamp(r.epochs / 6, 1, 5) : 0;
  return text + fmt::format("epochs: {}\nwarmup_epochs: {}\n", r.epochs, warmup);
}

std::string solver_file(const Recipe& r) {
  std::string weights;
  for (const std::string& name : r.body.weights) {
    const bool named = pretrained_weights(name) != nullptr;
    weights += "weights: " +
               literal(named ? name : std::filesystem::absolute(name).lexically_normal().string()) +
               "\n";
  }
  constexpr int64_t kMostBetweenLines = 100;
  const int64_t display =
      std::clamp<int64_t>(r.set.training.images / r.batch / 2, 1, kMostBetweenLines);
  return fmt::format(
      R"(# Written by `cortado fit`. `cortado train -solver` with this file gives the same run, and with
# -resume it goes on from the last snapshot. It leaves report.html alone, which `cortado report` writes.
net: "${{here}}/net.prototxt"
{weights}random_seed: {seed}

{learning}
# The weights of the best test are kept. Patience counts tests.
{share}test_epochs: {test_epochs}
test_initialization: false
best_by: {best_by}
best_margin: {best_margin}
patience: {patience}
best_weights: "${{here}}/{best}"
last_weights: "${{here}}/{last}"

display: {display}
average_loss: {display}
snapshot_epochs: {test_epochs}
keep_snapshots: 1
snapshot_prefix: "${{here}}/{snapshots}/run"
)",
      fmt::arg("weights", weights), fmt::arg("seed", r.seed),
      fmt::arg("learning", learning_fields(r)),
      fmt::arg("share", r.validation_share > 0
                            ? fmt::format("validation_share: {}\n", r.validation_share)
                            : ""),
      fmt::arg("best_by", literal(r.best_by)), fmt::arg("best_margin", r.best_margin),
      fmt::arg("test_epochs", r.test_epochs),
      fmt::arg("patience", (r.patience + r.test_epochs - 1) / r.test_epochs),
      fmt::arg("best", kBestWeights), fmt::arg("last", kFitLast),
      fmt::arg("snapshots", kFitSnapshots), fmt::arg("display", display));
}

}  // namespace

std::map<std::string, std::string> config_files(const Recipe& recipe) {
  const std::string body =
      fmt::format("# The layers of {}, up to its last. net.prototxt imports them.\n{}",
                  printable(recipe.body.name), layer_lines(recipe.body, 0, recipe.body.head));
  return {{"body.prototxt", body},
          {"net.prototxt", net_file(recipe)},
          {kFitSolver, solver_file(recipe)}};
}

}  // namespace cortado::framework
