#include "framework/config/solver_config.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "framework/config/expand.hpp"
#include "framework/config/unread.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

using Settings = proto::SolverParameter;

const std::vector<std::string> kTypes = {"SGD",      "Nesterov", "AdaGrad", "RMSProp",
                                         "AdaDelta", "Adam",     "AdamW",   "LARS"};

void override_fields(std::vector<Entry>& entries, Overrides& overrides) {
  for (const auto& given : overrides.values) {
    const std::string& name = given.first;
    const auto* field = Settings::descriptor()->FindFieldByName(name);
    if (field == nullptr || !overrides.declared.insert(name).second) continue;
    std::erase_if(entries, [&](const Entry& entry) { return entry.name == name; });
    const std::string flag = "-set " + name;
    if (field->cpp_type() == google::protobuf::FieldDescriptor::CPPTYPE_STRING) {
      entries.push_back({name, flag, Entry::Kind::string, given.second});
      continue;
    }
    for (Entry entry : parse_entries(name + ": " + given.second, flag)) {
      entry.origin = flag;
      entries.push_back(entry);
    }
  }
}

void check_settings(const SolverConfig& config) {
  const Settings& s = config.settings;
  const auto check = [&](bool good, const std::string& field, const std::string& demand) {
    require(good, "{}: {} {}", config.origin(field), field, demand);
  };
  const auto one_of = [&](const std::string& field, const std::string& value,
                          const std::vector<std::string>& known) {
    check(std::find(known.begin(), known.end(), value) != known.end(), field,
          fmt::format("cannot be \"{}\". {}", value, suggest(value, known)));
  };
  one_of("type", s.type(), kTypes);
  one_of("regularization_type", s.regularization_type(), {"L2", "L1"});
  if (s.max_iter() > 0 || s.epochs() > 0 || s.has_lr_policy()) {
    one_of("lr_policy", s.lr_policy(),
           {"fixed", "step", "multistep", "exp", "inv", "poly", "sigmoid", "cosine"});
  }
  if (s.lr_policy() == "step")
    check(s.stepsize() > 0 || !s.step_epochs().empty(), "stepsize",
          "must be above 0 for this policy");
  check(s.step_epochs().empty() || s.lr_policy() == "multistep" ||
            (s.lr_policy() == "step" && s.step_epochs_size() == 1 && s.step_epochs(0) > 0),
        "step_epochs", "takes one value above 0 for the step policy, or several for multistep");

  const std::pair<const char*, double> not_negative[] = {{"base_lr", s.base_lr()},
                                                         {"min_lr", s.min_lr()},
                                                         {"max_iter", s.max_iter()},
                                                         {"display", s.display()},
                                                         {"snapshot", s.snapshot()},
                                                         {"test_interval", s.test_interval()},
                                                         {"warmup_iter", s.warmup_iter()},
                                                         {"rampup_interval", s.rampup_interval()},
                                                         {"rampup_lr", s.rampup_lr()},
                                                         {"weight_decay", s.weight_decay()},
                                                         {"delta", s.delta()},
                                                         {"lars_trust", s.lars_trust()}};
  for (const auto& [field, value] : not_negative) {
    check(std::isfinite(value) && value >= 0, field,
          fmt::format("is {:g}; it must be 0 or more", value));
  }
  const std::pair<const char*, float> fractions[] = {
      {"momentum", s.momentum()}, {"momentum2", s.momentum2()}, {"rms_decay", s.rms_decay()}};
  for (const auto& [field, value] : fractions) {
    check(value >= 0 && value < 1, field,
          fmt::format("is {:g}; it must be from 0 to below 1", value));
  }
  if (s.type() == "AdaGrad" || s.type() == "RMSProp") {
    check(s.momentum() == 0, "momentum", "does not apply to " + s.type() + "; remove it");
  }
  check(std::isfinite(s.gamma()), "gamma", "must be finite");
  check(std::isfinite(s.power()), "power", "must be finite");
  check(s.iter_size() >= 1, "iter_size", "must be 1 or more");
  check(s.average_loss() >= 1, "average_loss", "must be 1 or more");
  for (const int batches : s.test_iter())
    check(batches >= 0, "test_iter", "must be 1 or more, or 0 for the whole set");
}

// Each of these fields defaults to 0, which Caffe accepts but which is seldom meant.
void warn_of_missing_rate_fields(const SolverConfig& config) {
  const Settings& s = config.settings;
  const std::string& policy = s.lr_policy();
  const auto needs = [&](bool given, const char* field, const char* effect) {
    if (given) return;
    log_warning(fmt::format("{}: lr_policy \"{}\" has no {}, so the rate {}; add one",
                            config.origin("lr_policy"), policy, field, effect));
  };
  const char* constant = "stays at base_lr";
  const bool steps = !s.stepvalue().empty() || !s.step_epochs().empty();
  if (s.has_lr_policy()) needs(s.has_base_lr(), "base_lr", "starts from 0");
  if (policy == "multistep") needs(steps, "stepvalue", constant);
  if (policy == "step" || (policy == "multistep" && steps))
    needs(s.has_gamma(), "gamma", "falls to 0 at its first drop");
  if (policy == "exp") needs(s.has_gamma(), "gamma", "is 0 after the first iteration");
  if (policy == "inv") needs(s.has_gamma(), "gamma", constant);
  if (policy == "inv" || policy == "poly") needs(s.has_power(), "power", constant);
  if (policy == "sigmoid") {
    needs(s.has_gamma(), "gamma", "stays at half of base_lr");
    needs(s.has_stepsize(), "stepsize", "starts halfway along its curve");
  }
}

void read_nets(SolverConfig& config, Overrides& overrides, const proto::NetState& extra) {
  const Settings& s = config.settings;
  const auto from_file = [&](const std::string& field, const std::string& path) {
    std::error_code ignored;
    require(std::filesystem::exists(path, ignored),
            "{}: there is no file {}. Relative paths start at the working directory; write "
            "\"${{here}}/name\" for a file beside this one",
            config.origin(field), path);
    return read_net(path, overrides);
  };
  const auto inline_net = [](proto::NetParameter net) {
    upgrade_net(net);
    warn_of_unread_settings(net);
    return net;
  };
  // The phase is only a default: the net's own state comes before it, and the solver's before that.
  const auto select = [](proto::NetParameter net, proto::Phase phase,
                         const proto::NetState& state) {
    if (!net.state().has_phase()) net.mutable_state()->set_phase(phase);
    return select_layers(std::move(net), state);
  };

  require(s.has_net() + s.has_net_param() + s.has_train_net() + s.has_train_net_param() == 1,
          "{}: give exactly one of net, net_param, train_net and train_net_param", config.file);
  const proto::NetParameter net = s.has_net()         ? from_file("net", s.net())
                                  : s.has_train_net() ? from_file("train_net", s.train_net())
                                  : s.has_net_param() ? inline_net(s.net_param())
                                                      : inline_net(s.train_net_param());
  proto::NetState train_state = s.train_state();
  train_state.MergeFrom(extra);
  config.train_net = select(net, proto::TRAIN, train_state);

  std::vector<proto::NetParameter> tests;
  for (const proto::NetParameter& test : s.test_net_param()) tests.push_back(inline_net(test));
  for (const std::string& path : s.test_net()) tests.push_back(from_file("test_net", path));
  while ((s.has_net() || s.has_net_param()) && std::ssize(tests) < s.test_iter_size()) {
    tests.push_back(net);
  }
  require(std::ssize(tests) == s.test_iter_size(),
          "{}: there are {} test nets but {} test_iter; give one for each",
          config.origin("test_iter"), tests.size(), s.test_iter_size());
  require(s.test_state().empty() || s.test_state_size() == s.test_iter_size(),
          "{}: there are {} test nets but {} test_state; give one for each, or none",
          config.origin("test_state"), tests.size(), s.test_state_size());
  require(tests.empty() || s.test_interval() > 0 || s.test_epochs() > 0,
          "{}: a test net needs a test_interval above 0; add one, or remove test_iter",
          config.origin("test_interval"));
  for (int i = 0; i < s.test_iter_size(); ++i) {
    config.test_nets.push_back(select(
        tests[i], proto::TEST, s.test_state().empty() ? proto::NetState() : s.test_state(i)));
  }
}

SolverConfig solver_from(std::vector<Entry> entries, const std::string& file, Overrides& overrides,
                         const proto::NetState& state) {
  SolverConfig config{.file = file};
  Settings& s = config.settings;
  override_fields(entries, overrides);
  fill_message(entries, s);
  for (const Entry& entry : entries) config.origins.try_emplace(entry.name, entry.origin);

  if (s.has_solver_type()) {
    require(!s.has_type(), "{}: solver_type is the old spelling of type; keep one",
            config.origin("solver_type"));
    s.set_type(kTypes[s.solver_type()]);
  }
  const std::filesystem::path path = file;
  std::error_code ignored;
  if (!s.has_snapshot_prefix()) {
    s.set_snapshot_prefix(path.parent_path() / path.stem());
  } else if (std::filesystem::is_directory(s.snapshot_prefix(), ignored)) {
    s.set_snapshot_prefix(s.snapshot_prefix() / path.stem());
  }
  check_settings(config);
  warn_of_missing_rate_fields(config);
  read_nets(config, overrides, state);
  return config;
}

}  // namespace

std::string SolverConfig::origin(const std::string& field) const {
  return origins.contains(field) ? origins.at(field) : file;
}

SolverConfig read_solver(const std::string& file, Overrides& overrides,
                         const proto::NetState& state) {
  return solver_from(read_config(file, overrides), file, overrides, state);
}

SolverConfig parse_solver(const std::string& text) {
  Overrides none;
  return solver_from(expand_config(text, "solver", none), "solver", none, {});
}

}  // namespace cortado::framework
