#include "framework/train/untyped_fillers.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "framework/config/net_config.hpp"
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

}  // namespace

void warn_of_untyped_fillers(Net& net) {
  std::string first_place;
  std::vector<std::string> others;
  for (int i = 0; i < net.config().layer_size(); ++i) {
    const proto::LayerParameter& layer = net.config().layer(i);
    const std::vector<Parameter>& parameters = net.layers()[i].parameters;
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

}  // namespace cortado::framework
