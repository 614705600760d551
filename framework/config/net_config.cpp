#include "framework/config/net_config.hpp"

#include <google/protobuf/text_format.h>

#include <algorithm>
#include <functional>

#include "framework/config/expand.hpp"
#include "framework/config/formulas.hpp"
#include "framework/config/net_text.hpp"
#include "framework/config/unread.hpp"
#include "framework/log.hpp"
#include "framework/onnx/import.hpp"

namespace cortado::framework {
namespace {

namespace pb = google::protobuf;

// V1 names are the current ones in capitals with underscores, but for these.
std::string current_type(const std::string& old) {
  static const std::map<std::string, std::string> irregular = {
      {"NONE", ""},         {"ABSVAL", "AbsVal"},
      {"ARGMAX", "ArgMax"}, {"BNLL", "BNLL"},
      {"LRN", "LRN"},       {"HDF5_DATA", "HDF5Data"},
      {"MVN", "MVN"},       {"HDF5_OUTPUT", "HDF5Output"},
      {"RELU", "ReLU"},     {"SOFTMAX_LOSS", "SoftmaxWithLoss"},
      {"TANH", "TanH"}};
  if (irregular.contains(old)) return irregular.at(old);
  std::string type;
  for (size_t i = 0; i < old.size(); ++i) {
    if (old[i] == '_') continue;
    type += i == 0 || old[i - 1] == '_' ? old[i] : static_cast<char>(std::tolower(old[i]));
  }
  return type;
}

template <class Source>
void move_transformation(Source& source, proto::LayerParameter& layer) {
  if (source.has_scale()) layer.mutable_transform_param()->set_scale(source.scale());
  if (source.has_mean_file()) layer.mutable_transform_param()->set_mean_file(source.mean_file());
  if (source.has_crop_size()) layer.mutable_transform_param()->set_crop_size(source.crop_size());
  if (source.has_mirror()) layer.mutable_transform_param()->set_mirror(source.mirror());
  source.clear_scale();
  source.clear_mean_file();
  source.clear_crop_size();
  source.clear_mirror();
}

proto::LayerParameter upgrade_layer(const proto::V1LayerParameter& old) {
  require(!old.has_layer(),
          "{}: this is the V0 form (layers {{ layer {{ }} }}); convert it with the "
          "upgrade_net_proto_text of Caffe 1.0",
          old.origin());
  proto::LayerParameter layer;
  layer.set_origin(old.origin());
  layer.set_name(old.name());
  layer.set_type(current_type(proto::V1LayerParameter::LayerType_Name(old.type())));
  *layer.mutable_bottom() = old.bottom();
  *layer.mutable_top() = old.top();
  *layer.mutable_blobs() = old.blobs();
  *layer.mutable_include() = old.include();
  *layer.mutable_exclude() = old.exclude();
  *layer.mutable_loss_weight() = old.loss_weight();
  const int specs = std::max(
      {old.param_size(), old.blob_share_mode_size(), old.blobs_lr_size(), old.weight_decay_size()});
  for (int i = 0; i < specs; ++i) {
    proto::ParamSpec& spec = *layer.add_param();
    if (i < old.param_size()) spec.set_name(old.param(i));
    if (i < old.blobs_lr_size()) spec.set_lr_mult(old.blobs_lr(i));
    if (i < old.weight_decay_size()) spec.set_decay_mult(old.weight_decay(i));
    if (i < old.blob_share_mode_size()) {
      spec.set_share_mode(static_cast<proto::ParamSpec::DimCheckMode>(old.blob_share_mode(i)));
    }
  }
  std::vector<const pb::FieldDescriptor*> fields;
  old.GetReflection()->ListFields(old, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (!std::string(field->name()).ends_with("_param")) continue;
    layer.GetReflection()
        ->MutableMessage(&layer, layer.GetDescriptor()->FindFieldByName(field->name()))
        ->CopyFrom(old.GetReflection()->GetMessage(old, field));
  }
  if (layer.has_data_param()) move_transformation(*layer.mutable_data_param(), layer);
  if (layer.has_image_data_param()) move_transformation(*layer.mutable_image_data_param(), layer);
  return layer;
}

void upgrade_inputs(proto::NetParameter& net) {
  const int inputs = net.input_size();
  if (inputs + net.input_dim_size() + net.input_shape_size() == 0) return;
  require(net.input_dim_size() > 0 ? net.input_shape().empty() && net.input_dim_size() == 4 * inputs
                                   : net.input_shape_size() == inputs,
          "{}: there are {} input, {} input_shape and {} input_dim fields; give each input one "
          "input_shape or four input_dim",
          net.origin(), inputs, net.input_shape_size(), net.input_dim_size());
  proto::LayerParameter& layer = *net.add_layer();
  layer.set_origin(net.origin());
  layer.set_name("input");
  layer.set_type("Input");
  layer.mutable_top()->Swap(net.mutable_input());
  auto& shapes = *layer.mutable_input_param()->mutable_shape();
  shapes.Swap(net.mutable_input_shape());
  for (int i = 0; i < net.input_dim_size(); ++i) {
    (i % 4 == 0 ? *shapes.Add() : shapes[i / 4]).add_dim(net.input_dim(i));
  }
  net.clear_input_dim();
  for (int i = net.layer_size() - 1; i > 0; --i) net.mutable_layer()->SwapElements(i, i - 1);
}

bool holds(const proto::NetStateRule& rule, const proto::NetState& state) {
  const auto has = [&](const std::string& stage) {
    return std::find(state.stage().begin(), state.stage().end(), stage) != state.stage().end();
  };
  return (!rule.has_phase() || rule.phase() == state.phase()) &&
         (!rule.has_min_level() || state.level() >= rule.min_level()) &&
         (!rule.has_max_level() || state.level() <= rule.max_level()) &&
         std::all_of(rule.stage().begin(), rule.stage().end(), has) &&
         std::none_of(rule.not_stage().begin(), rule.not_stage().end(), has);
}

// Replaces each batch size in the net by what `replace` returns for it.
void map_batch_sizes(proto::NetParameter& net, const std::function<int64_t(int64_t)>& replace) {
  const auto source = [&](auto* settings) {
    settings->set_batch_size(replace(settings->batch_size()));
  };
  const auto shapes = [&](auto* settings) {
    for (proto::BlobShape& shape : *settings->mutable_shape()) {
      if (shape.dim_size() > 0) shape.set_dim(0, replace(shape.dim(0)));
    }
  };
  for (proto::LayerParameter& layer : *net.mutable_layer()) {
    if (layer.has_data_param()) source(layer.mutable_data_param());
    if (layer.has_image_data_param()) source(layer.mutable_image_data_param());
    if (layer.has_hdf5_data_param()) source(layer.mutable_hdf5_data_param());
    if (layer.has_memory_data_param()) source(layer.mutable_memory_data_param());
    if (layer.has_input_param()) shapes(layer.mutable_input_param());
    if (layer.has_dummy_data_param()) {
      shapes(layer.mutable_dummy_data_param());
      for (uint32_t& num : *layer.mutable_dummy_data_param()->mutable_num()) num = replace(num);
    }
  }
}

}  // namespace

proto::NetParameter net_from(const Expansion& expansion, const std::string& file) {
  proto::NetParameter net;
  fill_message(expansion.entries, net);
  check_formulas(expansion.entries);
  net.set_origin(file);
  *net.mutable_recipe() = expansion.recipe(expansion.written);
  upgrade_net(net);
  return net;
}

proto::NetParameter read_net(const std::string& file, Overrides& overrides) {
  if (onnx::has_onnx_name(file)) return onnx::read_layers(file, overrides);
  proto::NetParameter net = net_from(expand_config(read_config_text(file), file, overrides), file);
  warn_of_unread_settings(net);
  return net;
}

proto::NetParameter parse_net(const std::string& text) {
  Overrides none;
  proto::NetParameter net = net_from(expand_config(text, "<text>", none), "<text>");
  warn_of_unread_settings(net);
  return net;
}

void upgrade_net(proto::NetParameter& net) {
  if (!net.layers().empty()) {
    require(net.layer().empty(),
            "{}: this net mixes `layers` with `layer`; write them all in one form",
            net.layers(0).origin());
    for (const proto::V1LayerParameter& old : net.layers()) *net.add_layer() = upgrade_layer(old);
    net.clear_layers();
  }
  upgrade_inputs(net);
}

bool is_selected(const proto::LayerParameter& layer, const proto::NetState& state) {
  require(layer.include().empty() || layer.exclude().empty(),
          "{}: it has both include and exclude rules; keep one kind", place_of(layer));
  const auto any_holds = [&](const auto& rules) {
    return std::ranges::any_of(rules,
                               [&](const proto::NetStateRule& rule) { return holds(rule, state); });
  };
  return layer.include().empty() ? !any_holds(layer.exclude()) : any_holds(layer.include());
}

proto::NetParameter select_layers(proto::NetParameter net, const proto::NetState& state) {
  net.mutable_state()->MergeFrom(state);
  pb::RepeatedPtrField<proto::LayerParameter> all;
  all.Swap(net.mutable_layer());
  for (proto::LayerParameter& layer : all) {
    if (is_selected(layer, net.state())) net.add_layer()->Swap(&layer);
  }
  require(!net.layer().empty(), "{}: the net has no layers in phase {}", net.origin(),
          proto::Phase_Name(net.state().phase()));
  return net;
}

proto::NetParameter select_layers(proto::NetParameter net, proto::Phase phase) {
  proto::NetState state;
  state.set_phase(phase);
  return select_layers(std::move(net), state);
}

int64_t batch_size(proto::NetParameter net) {
  int64_t first = 0;
  map_batch_sizes(net, [&](int64_t batch) { return first = first == 0 ? batch : first; });
  return first;
}

void set_batch_size(proto::NetParameter& net, int64_t batch) {
  map_batch_sizes(net, [&](int64_t) { return batch; });
}

std::string message_text(const pb::Message& message, bool one_line) {
  pb::TextFormat::Printer printer;
  printer.SetSingleLineMode(one_line);
  printer.SetUseUtf8StringEscaping(true);
  std::string text;
  printer.PrintToString(message, &text);
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

proto::NetParameter bare_net(proto::NetParameter net) {
  net.clear_origin();
  for (proto::LayerParameter& layer : *net.mutable_layer()) {
    layer.clear_origin();
    layer.clear_blobs();
    if (layer.has_transform_param()) layer.mutable_transform_param()->clear_trained();
  }
  return net;
}

std::string net_text(proto::NetParameter net) {
  net.clear_origin();
  net.clear_recipe();
  for (proto::LayerParameter& layer : *net.mutable_layer()) {
    layer.clear_origin();
    if (layer.has_transform_param()) layer.mutable_transform_param()->clear_trained();
  }
  return message_text(net);
}

std::string place_of(const proto::LayerParameter& layer) {
  return fmt::format("{}{}layer \"{}\"", layer.origin(), layer.origin().empty() ? "" : ": ",
                     layer.name());
}

}  // namespace cortado::framework
