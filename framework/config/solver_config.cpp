#include "framework/config/solver_config.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>

#include "framework/config/formulas.hpp"
#include "framework/config/net_text.hpp"
#include "framework/config/unread.hpp"
#include "framework/log.hpp"
#include "framework/net/recording/held_out.hpp"
#include "framework/onnx/import.hpp"
#include "framework/spelling.hpp"
#include "framework/zoo/shipped.hpp"

namespace cortado::framework {
namespace {

using Settings = proto::SolverParameter;

const std::vector<std::string> kTypes = {"SGD",  "Nesterov", "AdaGrad", "RMSProp", "AdaDelta",
                                         "Adam", "AdamW",    "LARS",    "LAMB",    "Muon"};

void override_fields(std::vector<Entry>& entries, Overrides& overrides) {
  // A file's setting in epochs would replace the one in iterations that a flag gives.
  static const std::map<std::string, std::string> in_epochs = {
      {"max_iter", "epochs"},           {"warmup_iter", "warmup_epochs"},
      {"test_interval", "test_epochs"}, {"snapshot", "snapshot_epochs"},
      {"stepsize", "step_epochs"},      {"stepvalue", "step_epochs"}};
  for (const auto& given : overrides.values) {
    const std::string& name = given.first;
    const auto* field = Settings::descriptor()->FindFieldByName(name);
    if (field == nullptr || overrides.declared.contains(name)) continue;
    const auto twin = in_epochs.find(name);
    const bool replaces = twin != in_epochs.end() && !overrides.values.contains(twin->second);
    std::erase_if(entries, [&](const Entry& entry) {
      return entry.name == name || (replaces && entry.name == twin->second);
    });
    const std::string flag = "-set " + name;
    const bool quoted_list =
        field->is_repeated() && (given.second.starts_with("[\"") || given.second.starts_with("['"));
    if (field->cpp_type() == google::protobuf::FieldDescriptor::CPPTYPE_STRING && !quoted_list) {
      entries.push_back({name, flag, Entry::Kind::string, given.second});
      continue;
    }
    for (Entry entry : parse_entries(name + ": " + given.second, flag)) {
      entry.origin = flag;
      entries.push_back(entry);
    }
  }
  for (int i = 0; i < Settings::descriptor()->field_count(); ++i)
    overrides.declared.emplace(Settings::descriptor()->field(i)->name());
}

std::string weights_ending(const Settings& s) {
  return s.snapshot_format() == Settings::HDF5 ? ".caffemodel.h5" : ".caffemodel";
}

void check_settings(const SolverConfig& config) {
  const Settings& s = config.settings;
  const auto check = [&](bool good, const std::string& field, const std::string& demand) {
    require(good, "{}: {} {}", config.origin(field.substr(0, field.find('.'))), field, demand);
  };
  const auto one_of = [&](const std::string& field, const std::string& value,
                          const std::vector<std::string>& known) {
    check(std::find(known.begin(), known.end(), value) != known.end(), field,
          fmt::format("cannot be \"{}\". {}", value, suggest(value, known)));
  };
  one_of("type", s.type(), kTypes);
  one_of("regularization_type", s.regularization_type(), {"L2", "L1"});
  if (s.max_iter() > 0 || s.epochs() > 0 || s.has_lr_policy()) {
    check(s.has_lr_policy(), "lr_policy",
          "is missing; lr_policy: \"fixed\" keeps the rate at base_lr");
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
  const std::pair<const char*, float> fractions[] = {{"momentum", s.momentum()},
                                                     {"momentum2", s.momentum2()},
                                                     {"rms_decay", s.rms_decay()},
                                                     {"ema_decay", s.ema_decay()},
                                                     {"best_margin", s.best_margin()}};
  for (const auto& [field, value] : fractions) {
    check(value >= 0 && value < 1, field,
          fmt::format("is {:g}; it must be from 0 to below 1", value));
  }
  if (s.type() == "AdaGrad" || s.type() == "RMSProp") {
    check(s.momentum() == 0, "momentum", "does not apply to " + s.type() + "; remove it");
  }
  for (const proto::ParamGroup& group : s.param_group()) {
    if (group.has_only()) one_of("param_group.only", group.only(), {"matrices", "vectors"});
    for (const auto& [field, value] : {std::pair("param_group.lr_mult", group.lr_mult()),
                                       {"param_group.decay_mult", group.decay_mult()}})
      check(std::isfinite(value) && value >= 0, field,
            fmt::format("is {:g}; it must be 0 or more", value));
  }
  constexpr uint32_t kMostMuonSteps = 20;
  check(s.type() == "Muon" || !s.has_muon(), "muon", "needs type: \"Muon\"");
  one_of("muon.others", s.muon().others(), {"AdamW", "Nesterov"});
  one_of("muon.scaling", s.muon().scaling(), {"adamw", "aspect", "none"});
  check(s.muon().momentum() >= 0 && s.muon().momentum() < 1, "muon.momentum",
        "must be from 0 to below 1");
  check(s.muon().steps() >= 1 && s.muon().steps() <= kMostMuonSteps, "muon.steps",
        fmt::format("must be from 1 to {}", kMostMuonSteps));

  const char* by = "needs best_by, which names a result of the test, such as \"accuracy\"";
  check(!s.best_by().empty() || s.patience() == 0, "patience", by);
  check(!s.best_by().empty() || !s.has_best_is(), "best_is", by);
  check(!s.best_by().empty() || s.best_margin() == 0, "best_margin", by);
  check(!s.best_by().empty() || s.best_weights().empty(), "best_weights", by);
  check(s.best_by().empty() || !s.test_iter().empty(), "best_by",
        "needs a test; add test_epochs: 1");
  if (s.has_best_is()) one_of("best_is", s.best_is(), {"highest", "lowest"});
  const std::string ending = weights_ending(s);
  for (const auto& [field, path] :
       {std::pair("best_weights", s.best_weights()), {"last_weights", s.last_weights()}})
    check(path.empty() || path.ends_with(ending), field,
          fmt::format("is {}, but is a copy of a snapshot, and so must end in {}", path, ending));
  check(std::isfinite(s.gamma()), "gamma", "must be finite");
  check(std::isfinite(s.power()), "power", "must be finite");
  check(s.iter_size() >= 1, "iter_size", "must be 1 or more");
  check(s.average_loss() >= 1, "average_loss", "must be 1 or more");
  for (const int batches : s.test_iter())
    check(batches >= 0, "test_iter", "must be 1 or more, or 0 for the whole set");
}

// Each of these fields defaults to 0, which Caffe accepts but which is seldom meant.
void check_rate_fields(const SolverConfig& config) {
  const Settings& s = config.settings;
  const std::string& policy = s.lr_policy();
  const auto lacking = [&](const char* field, const char* effect) {
    return fmt::format("{}: lr_policy \"{}\" has no {}, so the rate {}; add one",
                       config.origin("lr_policy"), policy, field, effect);
  };
  const auto needs = [&](bool given, const char* field, const char* effect) {
    if (!given) throw Error(lacking(field, effect));
  };
  const auto wants = [&](bool given, const char* field, const char* effect = "stays at base_lr") {
    if (!given) log_warning(lacking(field, effect));
  };
  const bool steps = !s.stepvalue().empty() || !s.step_epochs().empty();
  const bool has_length = s.has_max_iter() || s.epochs() > 0;
  if (s.has_lr_policy()) needs(s.has_base_lr(), "base_lr", "would be 0");
  if (policy == "step" || (policy == "multistep" && steps))
    needs(s.has_gamma(), "gamma", "would fall to 0 at its first drop");
  if (policy == "exp") needs(s.has_gamma(), "gamma", "would be 0 after the first iteration");
  if (policy == "poly" || policy == "cosine")
    needs(has_length, "max_iter or epochs", "has no end to fall towards");
  if (policy == "multistep") wants(steps, "stepvalue");
  if (policy == "inv") wants(s.has_gamma(), "gamma");
  if (policy == "inv" || policy == "poly") wants(s.has_power(), "power");
  if (policy == "sigmoid") {
    wants(s.has_gamma(), "gamma", "stays at half of base_lr");
    wants(s.has_stepsize(), "stepsize", "starts halfway along its curve");
  }
}

// For the net that stands in the solver's file as the entry `field` of this number.
proto::NetRecipe inline_recipe(const Expansion& solver, const std::string& field, int number) {
  std::vector<Entry> net;
  for (const Entry& entry : solver.written) {
    if (entry.name == "variables" || entry.name == "block") net.push_back(entry);
    if (entry.name == field && number-- == 0)
      net.insert(net.end(), entry.children.begin(), entry.children.end());
  }
  return solver.recipe(net);
}

void read_nets(SolverConfig& config, const Expansion& expansion, Overrides& overrides,
               const proto::NetState& extra) {
  const Settings& s = config.settings;
  const auto from_file = [&](const std::string& field, const std::string& path) {
    std::error_code ignored;
    require(std::filesystem::exists(path, ignored) || shipped_text(path),
            "{}: there is no file {}. {}{}", config.origin(field), path,
            path.starts_with('/') ? ""
                                  : "Relative paths start at the working directory; write "
                                    "\"${here}/name\" for a file beside this one. ",
            suggest(path, shipped_models(), "`cortado models` lists the nets that go by name"));
    return read_net(path, overrides);
  };
  const auto inline_net = [&](proto::NetParameter net, const std::string& field, int number = 0) {
    *net.mutable_recipe() = inline_recipe(expansion, field, number);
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
                                  : s.has_net_param()
                                      ? inline_net(s.net_param(), "net_param")
                                      : inline_net(s.train_net_param(), "train_net_param");
  proto::NetState train_state = s.train_state();
  train_state.MergeFrom(extra);
  config.train_net = select(net, proto::TRAIN, train_state);

  std::vector<proto::NetParameter> tests;
  for (int i = 0; i < s.test_net_param_size(); ++i)
    tests.push_back(inline_net(s.test_net_param(i), "test_net_param", i));
  for (const std::string& path : s.test_net()) tests.push_back(from_file("test_net", path));
  while ((s.has_net() || s.has_net_param()) && std::ssize(tests) < s.test_iter_size()) {
    tests.push_back(net);
  }
  require(!tests.empty() || s.test_epochs() == 0,
          "{}: there is no net to test; give a test_net, or `net` in place of train_net",
          config.origin("test_epochs"));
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

void fill_defaults(Settings& s) {
  if ((s.type() == "AdamW" || s.type() == "LAMB" || s.type() == "Muon") && !s.has_momentum())
    s.set_momentum(0.9F);
  if (s.type() == "LAMB" && !s.has_delta()) s.set_delta(1e-6F);
  if (!s.best_by().empty() && s.best_weights().empty())
    s.set_best_weights(s.snapshot_prefix() + "_best" + weights_ending(s));
  if (s.validation_share() > 0 && s.test_interval() == 0 && s.test_epochs() == 0)
    s.set_test_epochs(1);
  if ((s.test_epochs() > 0 || s.validation_share() > 0) && s.test_iter().empty()) {
    const int named = s.test_net_size() + s.test_net_param_size();
    s.mutable_test_iter()->Resize(std::max({named, s.test_state_size(), 1}), 0);
  }
}

SolverConfig solver_from(const std::string& text, const std::string& file, Overrides& overrides,
                         const proto::NetState& state) {
  const Expansion expansion = expand_config(text, file, overrides);
  std::vector<Entry> entries = expansion.entries;
  SolverConfig config{.file = file};
  Settings& s = config.settings;
  override_fields(entries, overrides);
  fill_message(entries, s);
  check_formulas(entries);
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
  } else if (s.snapshot_prefix().ends_with('/') ||
             std::filesystem::is_directory(s.snapshot_prefix(), ignored)) {
    s.set_snapshot_prefix(s.snapshot_prefix() / path.stem());
  }
  fill_defaults(s);
  check_settings(config);
  check_rate_fields(config);
  read_nets(config, expansion, overrides, state);
  within(config.origin("validation_share"), [&] { plan_held_out_share(config); });
  if (onnx::has_onnx_name(config.train_net.origin()) && s.weights().empty())
    s.add_weights(config.train_net.origin());
  return config;
}

}  // namespace

std::string SolverConfig::origin(const std::string& field) const {
  return origins.contains(field) ? origins.at(field) : file;
}

SolverConfig read_solver(const std::string& file, Overrides& overrides,
                         const proto::NetState& state) {
  std::string path = solver_path(file);
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored))
    path = std::filesystem::path(path) / "solver.prototxt";
  return solver_from(read_config_text(path), path, overrides, state);
}

SolverConfig parse_solver(const std::string& text) {
  Overrides none;
  return parse_solver(text, none);
}

SolverConfig parse_solver(const std::string& text, Overrides& overrides,
                          const proto::NetState& state) {
  return solver_from(text, "solver", overrides, state);
}

}  // namespace cortado::framework
