#include "framework/config/settings.hpp"

#include <algorithm>
#include <charconv>

#include "framework/log.hpp"
#include "framework/net/context.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

Device flagged_gpu(const std::string& flag) {
  const std::vector<std::string> list = split_commas(flag);
  require(list.size() == 1 && (flag != "all" || cuda_device_count() <= 1),
          "-gpu {}: only train uses more than one GPU; name one, such as -gpu 0", flag);
  return within("-gpu " + flag,
                [&] { return Device::cuda(flag == "all" ? 0 : parse_count(list[0], "it")); });
}

Device target_card(const std::string& name) {
  Device card = within("-target", [&] { return Device::described(name); });
  const Tensor x = Tensor::packed(DataType::f32, {1});
  require(!list_choices(assign(x, 0), card).empty(),
          "-target {}: this build has no CUDA engines to plan with; install CUDA Toolkit 13 or "
          "later and build again in a new build folder",
          name);
  return card;
}

proto::NetState state_of(const RunSettings& settings) {
  proto::NetState state;
  if (settings.level) state.set_level(*settings.level);
  for (const std::string& stage : split_commas(settings.stages)) state.add_stage(stage);
  return state;
}

}  // namespace

int parse_count(const std::string& text, const std::string& what) {
  int number = -1;
  const char* end = text.data() + text.size();
  const bool whole = std::from_chars(text.data(), end, number).ptr == end;
  require(whole && number >= 0, "{} must be a whole number from 0 up, not \"{}\"", what, text);
  return number;
}

Overrides overrides_of(const RunSettings& settings) {
  Overrides overrides;
  for (const std::string& assignment : settings.assignments) {
    const size_t equals = assignment.find('=');
    require(equals != std::string::npos && equals > 0, "-set takes name=value, not \"{}\"",
            assignment);
    overrides.values[assignment.substr(0, equals)] = assignment.substr(equals + 1);
  }
  return overrides;
}

NetSource net_source(const std::string& prototxt, const std::string& weights, proto::Phase phase,
                     const RunSettings& settings) {
  return {prototxt,           split_commas(weights), phase, overrides_of(settings),
          state_of(settings), settings.batch};
}

SolverConfig solver_config(const std::string& file, const RunSettings& settings,
                           const std::string& text) {
  Overrides overrides = overrides_of(settings);
  SolverConfig config = text.empty() ? read_solver(file, overrides, state_of(settings))
                                     : parse_solver(text, overrides, state_of(settings));
  overrides.require_all_used();
  if (settings.batch > 0) set_batch_size(config.train_net, settings.batch);
  return config;
}

RunOptions run_options(const RunSettings& settings) {
  RunOptions options{
      .graph = {.plan = {.workspace_limit = settings.workspace_limit.value_or(SIZE_MAX),
                         .deterministic = settings.deterministic,
                         .tune = settings.tune},
                .fuse = !settings.no_fusion,
                .reuse_memory = !settings.no_reuse,
                .overlap = !settings.no_overlap,
                .recompute = !settings.no_recompute},
      .memory_limit = settings.memory_limit};
  if (!settings.target.empty()) {
    options.device = target_card(settings.target);
  } else if (!settings.gpu.empty()) {
    options.device = flagged_gpu(settings.gpu);
  } else if (settings.cpu) {
    options.device = Device::cpu();
  }
  if (!settings.precision.empty())
    options.precision = within("-precision", [&] { return parse_precision(settings.precision); });
  for (const std::string& item : split_commas(settings.engine)) {
    const size_t equals = item.rfind('=');
    if (equals == std::string::npos) {
      options.graph.plan.engine = item;
      continue;
    }
    for (const bool backward : {false, true})
      options.graph.engines[Author{item.substr(0, equals), backward}.label()] =
          item.substr(equals + 1);
  }
  return options;
}

}  // namespace cortado::framework
