#include "apps/cortado/setup.hpp"

#include <algorithm>
#include <charconv>
#include <random>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "core/operation.hpp"
#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::app {

using namespace framework;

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

Device choose_device(const RunFlags& flags, const proto::SolverParameter& solver) {
  if (!flags.target.empty()) return target_card(flags.target);
  if (!flags.gpu.empty()) return flagged_gpu(flags.gpu);
  if (flags.cpu || solver.solver_mode() == proto::SolverParameter::CPU) return Device::cpu();
  const std::string obstacle = why_no_cuda();
  if (obstacle.empty())
    return within("device_id", [&] { return Device::cuda(solver.device_id()); });
  if (solver.has_solver_mode() || cuda_device_count() > 0) {
    log_warning(fmt::format("{}: {}",
                            solver.has_solver_mode() ? "solver_mode is GPU, but none can be used"
                                                     : "The GPU cannot be used",
                            obstacle));
  }
  return Device::cpu();
}

// NVCaffe's fields ask for FLOAT16 or FLOAT. Sums are FP32 here whatever its math fields say.
bool wants_nvcaffe_fp16(const proto::NetParameter& net) {
  const auto check = [](const std::string& place, proto::Type forward, proto::Type backward,
                        proto::Type forward_math, proto::Type backward_math) {
    for (const proto::Type type : {forward, backward, forward_math, backward_math}) {
      require(type == proto::FLOAT || type == proto::FLOAT16,
              "{}: the type {} is not supported; use FLOAT or FLOAT16", place,
              proto::Type_Name(type));
    }
    require(forward == backward, "{}: the forward and backward types differ; make them the same",
            place);
  };
  const proto::Type usual = net.default_forward_type();
  check(net.origin(), usual, net.default_backward_type(), net.default_forward_math(),
        net.default_backward_math());
  for (const proto::LayerParameter& layer : net.layer()) {
    const proto::Type type = layer.has_forward_type() ? layer.forward_type() : usual;
    check(place_of(layer), type, layer.has_backward_type() ? layer.backward_type() : type,
          layer.forward_math(), layer.backward_math());
    require(type == proto::FLOAT || usual == proto::FLOAT16,
            "{}: one layer cannot be FLOAT16 in a FLOAT net; set default_forward_type and "
            "default_backward_type",
            place_of(layer));
  }
  return usual == proto::FLOAT16;
}

Precision choose_precision(const RunFlags& flags, const proto::NetParameter& net,
                           const proto::SolverParameter& solver, const Device& device) {
  const bool nvcaffe_fp16 = wants_nvcaffe_fp16(net);
  const std::pair<std::string, std::string> choices[] = {{"-precision", flags.precision},
                                                         {"the solver", solver.precision()},
                                                         {net.origin(), net.precision()}};
  for (const auto& choice : choices) {
    if (!choice.second.empty())
      return within(choice.first, [&] { return parse_precision(choice.second); });
  }
  if (nvcaffe_fp16) return Precision::fp16;
  return device.is_cuda() ? Precision::tf32 : Precision::fp32;
}

// The graph passes over a preference that it cannot follow, and so would pass over a misspelt one.
void require_engine(const std::string& choice) {
  std::set<std::string> known = {"reference"};
  std::vector<const Operation*> operations = all_operations();
  operations.push_back(&Call::operation());
  for (const Operation* operation : operations) {
    for (const auto& engine : operation->engines) known.insert(engine.name);
  }
  const std::string name = choice.substr(0, choice.find(':'));
  framework::require(known.contains(name), "this build has no engine \"{}\". {}", name,
                     suggest(name, {known.begin(), known.end()}));
}

// Reads a list such as "sm90,conv1=general".
void choose_engines(const std::string& list, const proto::NetParameter& net, GraphOptions& graph) {
  std::vector<std::string> layers;
  for (const proto::LayerParameter& layer : net.layer()) layers.push_back(layer.name());
  for (const std::string& item : split_commas(list)) {
    const size_t equals = item.rfind('=');
    const std::string engine = equals == std::string::npos ? item : item.substr(equals + 1);
    within("-engine " + item, [&] { require_engine(engine); });
    if (equals == std::string::npos) {
      graph.plan.engine = engine;
      continue;
    }
    const std::string layer = item.substr(0, equals);
    require(std::find(layers.begin(), layers.end(), layer) != layers.end(),
            "-engine {}: the net has no layer \"{}\". {}", item, layer, suggest(layer, layers));
    graph.engines[layer] = graph.engines[layer + " backward"] = engine;
  }
}

int64_t largest_fitting_batch(int64_t too_large, RunOptions options, const MemoryProbe& need_at) {
  options.graph.plan.tune = false;
  const Severity level = set_log_level(Severity::error);
  int64_t fits = 0;
  try {
    while (too_large - fits > 1) {
      const int64_t batch = (fits + too_large) / 2;
      (need_at(batch, options).fits() ? fits : too_large) = batch;
    }
  } catch (const Error&) {
    fits = -1;  // the net's shapes tie it to its batch size
  }
  set_log_level(level);
  return fits;
}

}  // namespace

std::vector<std::string> split_commas(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) {
    if (!item.empty()) items.push_back(item);
  }
  return items;
}

int parse_count(const std::string& text, const std::string& what) {
  int number = -1;
  const char* end = text.data() + text.size();
  const bool whole = std::from_chars(text.data(), end, number).ptr == end;
  require(whole && number >= 0, "{} must be a whole number from 0 up, not \"{}\"", what, text);
  return number;
}

Overrides overrides_of(const RunFlags& flags) {
  Overrides overrides;
  for (const std::string& assignment : flags.assignments) {
    const size_t equals = assignment.find('=');
    require(equals != std::string::npos && equals > 0, "-set takes name=value, not \"{}\"",
            assignment);
    overrides.values[assignment.substr(0, equals)] = assignment.substr(equals + 1);
  }
  return overrides;
}

proto::NetState state_of(const RunFlags& flags) {
  proto::NetState state;
  if (flags.level) state.set_level(*flags.level);
  for (const std::string& stage : split_commas(flags.stages)) state.add_stage(stage);
  return state;
}

proto::NetParameter read_model(const std::string& file, proto::Phase phase, const RunFlags& flags) {
  require(!file.empty(), "name the net's prototxt with -model");
  Overrides overrides = overrides_of(flags);
  proto::NetState state = state_of(flags);
  state.set_phase(phase);
  proto::NetParameter net = select_layers(read_net(file, overrides), state);
  overrides.require_all_used();
  if (flags.batch > 0) set_batch_size(net, flags.batch);
  return net;
}

RunOptions run_options(const RunFlags& flags, const proto::NetParameter& net,
                       const proto::SolverParameter& solver) {
  RunOptions options{.device = choose_device(flags, solver), .memory_limit = flags.memory_limit};
  options.precision = choose_precision(flags, net, solver, options.device);
  options.graph = {.plan = {.workspace_limit = flags.workspace_limit.value_or(SIZE_MAX),
                            .deterministic = flags.deterministic,
                            .tune = flags.tune},
                   .fuse = !flags.no_fusion,
                   .reuse_memory = !flags.no_reuse,
                   .overlap = !flags.no_overlap};
  choose_engines(flags.engine, net, options.graph);
  options.seed = solver.random_seed() >= 0 ? solver.random_seed() : std::random_device()();
  const Device& device = options.device;
  log_info(fmt::format("Using {} in {}",
                       device.index < 0   ? "a description of the " + device.name
                       : device.is_cuda() ? fmt::format("GPU {} ({})", device.index, device.name)
                                          : fmt::format("the CPU ({} threads)", device.processors),
                       precision_name(options.precision)));
  if (solver.debug_info() || net.debug_info()) log_warning("debug_info prints nothing in Cortado");
  return options;
}

void prepare_within_memory(Runtime& runtime, int64_t batch, const MemoryProbe& need_at) {
  const MemoryNeed need = runtime.compile();
  if (!need.fits()) {
    const int64_t fits = largest_fitting_batch(batch, runtime.options(), need_at);
    fail("at batch {} the net needs {} of memory, but {} is available; {}", batch,
         format_bytes(need.needed), format_bytes(need.available),
         fits > 0    ? fmt::format("the largest batch that fits is {0} (-batch {0})", fits)
         : fits == 0 ? "not even a batch of 1 fits beside the parameters and any test nets"
                     : "lower the batch size");
  }
  log_info("Memory required: " + format_bytes(need.needed));
  runtime.prepare();
}

}  // namespace cortado::app
