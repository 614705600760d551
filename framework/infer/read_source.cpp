#include "framework/infer/read_source.hpp"

#include <algorithm>

#include "data/files.hpp"
#include "framework/checkpoint/image_layers.hpp"
#include "framework/checkpoint/loading.hpp"
#include "framework/checkpoint/model.hpp"
#include "framework/config/net_config.hpp"
#include "framework/config/net_text.hpp"
#include "framework/config/unread.hpp"
#include "framework/log.hpp"
#include "framework/net/recording/image_source.hpp"
#include "framework/onnx/import.hpp"
#include "framework/spelling.hpp"
#include "framework/zoo/pretrained.hpp"

namespace cortado::framework {
namespace {

void log_carried_variables(const Expansion& expansion, const proto::NetRecipe& trained,
                           const std::string& file) {
  for (const std::string& text : expansion.from_training) {
    const std::string line = text.substr(0, text.find_last_not_of(" \n") + 1);
    const bool was_given = std::ranges::any_of(trained.variable(), [&](const auto& variable) {
      return variable.text() == text && variable.given();
    });
    if (was_given) {
      log_info("As in training, " + line);
    } else {
      log_warning(fmt::format(
          "As in training, {}. {} now has another value; to use that, give it with -set", line,
          file));
    }
  }
}

void log_other_preparation(const proto::NetParameter& net, const Layers& trained) {
  for (const proto::LayerParameter& layer : net.layer()) {
    const proto::LayerParameter* before =
        reads_images(layer) ? counterpart(layer, trained) : nullptr;
    if (before == nullptr) continue;
    const std::vector<std::string> differences =
        preparation_differences(layer, *before, Preparation::all);
    if (!differences.empty())
      log_warning(fmt::format("{}: it prepares images unlike the net that was trained: {}",
                              place_of(layer), join(differences)));
  }
}

}  // namespace

bool brings_weights(const std::string& model) {
  return onnx::has_onnx_name(model) || pretrained_net(model) != nullptr ||
         weights_meant_by(model) != model;
}

ReadSource::ReadSource(NetSource source, Fetch fetch)
    : as_trained_(source.phase == proto::TEST || source.prototxt.empty()) {
  if (source.weights.empty() && source.text.empty() &&
      weights_meant_by(source.prototxt) != source.prototxt) {
    source.weights = {std::exchange(source.prototxt, "")};
    as_trained_ = true;
  }
  // An ONNX model is weights that carry their net. Its variables are set as it is read.
  const bool imports = onnx::has_onnx_name(source.prototxt);
  if (imports) source.weights.insert(source.weights.begin(), std::exchange(source.prototxt, ""));
  as_trained_ |= imports;
  for (const std::string& path : source.weights) {
    files_.push_back(onnx::has_onnx_name(path) ? onnx::read_model(path, source.overrides)
                                               : read_weights_file(path));
  }
  const Pretrained* named = pretrained_net(source.prototxt);
  if (named != nullptr && files_.empty() && fetch == Fetch::if_no_weights)
    files_.push_back(read_pretrained(*named));
  std::string carrier;
  for (const WeightsFile& file : files_) {
    if (file.model.has_version()) carrier = file.path;
    if (file.model.has_version() || (carrier.empty() && file.model.has_classes()))
      model = file.model;
  }
  if (source.prototxt.empty() && carrier.empty() && !source.weights.empty() &&
      pretrained_weights(source.weights[0]) != nullptr)
    source.prototxt = source.weights[0];
  proto::NetState state = source.state;
  state.set_phase(source.phase);
  if (source.prototxt.empty()) {
    require(!files_.empty(),
            "name the net's prototxt with -model, or weights that carry it with -weights");
    require(!carrier.empty(),
            "{} holds weights alone, and not their net; name its prototxt with -model",
            join(source.weights));
    if (imports) carrier = files_[0].path;
    Overrides none;
    config = carried_net(imports ? files_[0].model : model, carrier, state,
                         onnx::has_onnx_name(carrier) ? none : source.overrides);
  } else {
    read_prototxt(source, state);
  }
  source.overrides.require_all_used();
  if (source.batch > 0) set_batch_size(config, source.batch);
  if (as_trained_) give_trained_images(config, model.image_layer());
  if (source.phase == proto::TEST) log_other_preparation(config, model.image_layer());
}

void ReadSource::read_prototxt(NetSource& source, const proto::NetState& state) {
  const proto::NetRecipe trained = as_trained_ ? trained_variables(model) : proto::NetRecipe();
  const Expansion expansion =
      expand_config(source.text.empty() ? read_config_text(source.prototxt) : source.text,
                    source.prototxt, source.overrides, trained);
  log_carried_variables(expansion, trained, source.prototxt);
  config = net_from(expansion, source.prototxt);
  warn_of_unread_settings(config);
  config = select_layers(std::move(config), state);
}

// Why stored shapes may not fit the net, and what to do about it.
std::string ReadSource::remedy() const {
  if (!as_trained_) return "To train this layer afresh, rename it";
  if (const Pretrained* published = pretrained_net(files_.back().path))
    return fmt::format("These weights are for the net of -model {}, with its own variables",
                       published->name);
  if (model.has_version())
    return "The weights carry the net that they were trained in; to use it, leave out -model and "
           "-set";
  for (const proto::LayerParameter& layer : config.layer()) {
    const std::string source = source_of(layer);
    if (!reads_images(layer) || layer.image_data_param().new_height() > 0 ||
        data::path_exists(source) || data::path_exists(source + ".gz")) {
      continue;
    }
    return fmt::format(
        "There is no {}, so the size of its images is only a guess. Run this where that path leads "
        "to the data, or change the source of {}; and repeat the -set flags of the training run",
        source, place_of(layer));
  }
  return "Repeat the -set flags of the training run, and give data of the same size";
}

LoadReport ReadSource::load_into(Net& net, bool whole) const {
  if (files_.empty()) return {};
  LoadReport report = load_files(
      {&net}, files_, as_trained_ ? WeightsUse::as_trained : WeightsUse::fine_tuning, remedy());
  for (int i = 0; i < net.config().layer_size(); ++i) {
    if (net.config().layer(i).blobs_size() > 0) std::erase(report.fresh, net.core().layers[i].key);
  }
  require(!whole || report.fresh.empty(), "{} lacks the layers {}; {}", files_.back().path,
          join(report.fresh, 8),
          model.has_version() ? "to use the net that it carries, leave out -model and -set"
                              : "repeat the -set flags of the training run");
  log_report(report);
  return report;
}

std::unique_ptr<Net> make_net(proto::NetParameter config, const RunOptions& options,
                              DataOptions data) {
  return std::make_unique<Net>(std::make_shared<NetCore>(
      std::move(config), std::make_shared<RunContext>(options), std::move(data)));
}

std::unique_ptr<Net> open_net(const NetSource& source, const RunOptions& options) {
  const ReadSource read(source, Fetch::if_no_weights);
  std::unique_ptr<Net> net =
      make_net(read.config, settled(options, read.config), {MissingData::defer});
  read.load_into(*net, /*whole=*/source.phase == proto::TEST);
  return net;
}

}  // namespace cortado::framework
