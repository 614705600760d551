#include "framework/train/groups.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

using Patterns = google::protobuf::RepeatedPtrField<std::string>;
using LayerSet = std::set<int>;

bool name_matches(const std::string& pattern, const std::string& name) {
  return name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         fnmatch((pattern + "[./]*").c_str(), name.c_str(), 0) == 0;
}

// Of the layers that have parameters. A list that starts by taking some out starts from all, as
// does an empty one.
LayerSet layers_matching(const NetCore& net, const Patterns& lists) {
  std::vector<std::string> patterns, names;
  for (const std::string& list : lists) {
    for (const std::string& item : split_commas(list))
      patterns.push_back(item.substr(std::min(item.find_first_not_of(' '), item.size())));
  }
  LayerSet all;
  for (int i = 0; i < net.config.layer_size(); ++i) {
    if (net.layers[i].parameters.empty()) continue;
    all.insert(i);
    names.push_back(net.config.layer(i).name());
  }
  LayerSet chosen =
      lists.empty() || (!patterns.empty() && patterns[0].starts_with('!')) ? all : LayerSet();
  for (const std::string& given : patterns) {
    const bool takes_out = given.starts_with('!');
    const std::string pattern = given.substr(takes_out ? 1 : 0);
    const auto matches = [&](int i) { return name_matches(pattern, net.config.layer(i).name()); };
    require(std::ranges::any_of(all, matches), "no layer with parameters matches \"{}\". {}",
            pattern, suggest(pattern, names, "The net has " + join(names, 8)));
    if (takes_out) {
      std::erase_if(chosen, matches);
    } else {
      std::ranges::copy_if(all, std::inserter(chosen, chosen.end()), matches);
    }
  }
  return chosen;
}

bool is_matrix(const ParameterRecord& record) { return record.value.rank() >= 2; }

std::set<ParameterRecord*> records_of(const NetCore& net, const LayerSet& layers,
                                      const std::string& only = "") {
  std::set<ParameterRecord*> records;
  for (const int i : layers) {
    for (const Parameter& parameter : net.layers[i].parameters) {
      if (only.empty() || is_matrix(*parameter.record) == (only == "matrices"))
        records.insert(parameter.record);
    }
  }
  return records;
}

void freeze_layers(NetCore& net, const Patterns& patterns) {
  const LayerSet layers = layers_matching(net, patterns);
  for (const int i : layers) net.layers[i].frozen = true;
  for (ParameterRecord* record : records_of(net, layers)) record->rate_mult = 0;
  const LayerSet all = layers_matching(net, {});
  require(std::ranges::any_of(records_of(net, all), &ParameterRecord::learns),
          "it leaves nothing to learn; take the last layer out again, as in \"*,!{}\"",
          all.empty() ? "" : net.config.layer(*all.rbegin()).name());
  log_info(
      fmt::format("Froze {} of the {} layers that have parameters", layers.size(), all.size()));
}

void apply_group(const NetCore& net, const proto::ParamGroup& group) {
  for (ParameterRecord* record :
       records_of(net, layers_matching(net, group.layer()), group.only())) {
    record->rate_mult = record->rate_mult.value_or(1) * group.lr_mult();
    record->decay_mult = record->decay_mult.value_or(1) * group.decay_mult();
    if (group.max_iter() > 0) record->learning_steps = group.max_iter();
  }
}

// Muon suits neither the layer that reads the input nor the one that gives the scores.
LayerSet hidden_products(const NetCore& net) {
  LayerSet layers = layers_matching(net, {});
  std::erase_if(layers, [&](int i) {
    const std::string& type = net.config.layer(i).type();
    return type != "Convolution" && type != "Deconvolution" && type != "InnerProduct";
  });
  return layers.size() <= 2 ? LayerSet()
                            : LayerSet(std::next(layers.begin()), std::prev(layers.end()));
}

void choose_for_muon(const NetCore& net, const Patterns& patterns) {
  const std::set<ParameterRecord*> records = records_of(
      net, patterns.empty() ? hidden_products(net) : layers_matching(net, patterns), "matrices");
  require(!records.empty(),
          "it has no matrix to train; name some layers, as in muon {{ layer: \"conv*\" }}");
  for (ParameterRecord* record : records) record->by_muon = true;
}

}  // namespace

void apply_groups(const SolverConfig& config, NetCore& net) {
  const proto::SolverParameter& settings = config.settings;
  const auto place = [&](const std::string& field) { return config.origin(field) + ": " + field; };
  for (const proto::ParamGroup& group : settings.param_group())
    within(place("param_group"), [&] { apply_group(net, group); });
  if (std::ranges::any_of(settings.freeze(), [](const std::string& list) { return !list.empty(); }))
    within(place("freeze"), [&] { freeze_layers(net, settings.freeze()); });
  if (settings.type() == "Muon")
    within(place("muon"), [&] { choose_for_muon(net, settings.muon().layer()); });
}

}  // namespace cortado::framework
