// Choosing the device, the precision and the seed.
#include <algorithm>
#include <random>
#include <set>

#include "framework/config/net_text.hpp"
#include "framework/log.hpp"
#include "framework/net/context.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

const std::vector<std::string> kPrecisions = {"fp32", "tf32", "bf16", "fp16", "auto"};

bool is_unset(const Device& device) { return device.name.empty(); }

Device choose_device(const proto::SolverParameter& solver, const Ranks& ranks) {
  if (solver.solver_mode() == proto::SolverParameter::CPU) return Device::cpu();
  // A GPU that is there but cannot be used is no reason to train a hundred times slower.
  if (cuda_device_count() > 0) {
    const int index = ranks.own_gpu(solver.device_id());
    try {
      return Device::cuda(index);
    } catch (const Error& error) {
      fail("{}{}. To run on the CPU instead, give -cpu",
           solver.has_device_id() ? "device_id: " : "", error.what());
    }
  }
  if (solver.has_solver_mode())
    log_warning("solver_mode is GPU, but none can be used: " + why_no_cuda());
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

// Precision::unset if nothing names one.
Precision named_precision(const RunOptions& options, const proto::NetParameter& net,
                          const proto::SolverParameter& solver) {
  const bool nvcaffe_fp16 = wants_nvcaffe_fp16(net);
  if (options.precision != Precision::unset) return options.precision;
  if (!solver.precision().empty())
    return within("the solver", [&] { return parse_precision(solver.precision()); });
  if (!net.precision().empty())
    return within(net.origin(), [&] { return parse_precision(net.precision()); });
  return nvcaffe_fp16 ? Precision::fp16 : Precision::unset;
}

// The graph passes over a preference that it cannot follow, and so would pass over a misspelt one.
void require_engine_layers(const RunOptions& options, const proto::NetParameter& net) {
  std::vector<std::string> layers;
  std::set<std::string> labels;
  for (const proto::LayerParameter& layer : net.layer()) {
    layers.push_back(layer.name());
    labels.insert({layer.name(), Author{layer.name(), /*backward=*/true}.label()});
  }
  for (const auto& [label, engine] : options.graph.engines) {
    if (labels.contains(label) || label == "update") continue;
    fail("-engine {0}={1}: the net has no layer \"{0}\". {2}", label, engine,
         suggest(label, layers));
  }
}

}  // namespace

Precision parse_precision(const std::string& name) {
  const auto found = std::ranges::find(kPrecisions, name);
  require(found != kPrecisions.end(), "there is no precision \"{}\"; the choices are {}", name,
          join(kPrecisions));
  return static_cast<Precision>(found - kPrecisions.begin());
}

std::string precision_name(Precision precision) {
  return precision == Precision::unset ? "unset" : kPrecisions[static_cast<int>(precision)];
}

Precision automatic_precision(const Device& device) {
  if (!device.is_cuda()) return Precision::fp32;
  return device.architecture >= 80 ? Precision::bf16 : Precision::fp16;
}

RunOptions settled(RunOptions options, const proto::NetParameter& net,
                   const proto::SolverParameter& solver) {
  require_engine_layers(options, net);
  if (is_unset(options.device)) options.device = choose_device(solver, *options.ranks);
  const Device& device = options.device;
  options.precision = named_precision(options, net, solver);
  if (options.precision == Precision::automatic) options.precision = automatic_precision(device);
  if (options.precision == Precision::unset) {
    options.precision = device.is_cuda() ? Precision::tf32 : Precision::fp32;
    options.precision_by_default = true;
  }
  if (options.seed == kUnsetSeed)
    options.seed = solver.random_seed() >= 0 ? solver.random_seed() : std::random_device()();
  log_info(fmt::format("Using {} in {}",
                       device.index < 0   ? "a description of the " + device.name
                       : device.is_cuda() ? fmt::format("GPU {} ({})", device.index, device.name)
                                          : fmt::format("the CPU ({} threads)", device.processors),
                       precision_name(options.precision)));
  if (solver.debug_info() || net.debug_info()) log_warning("debug_info prints nothing in Cortado");
  return options;
}

const std::shared_ptr<RunContext>& Runtime::context(const proto::NetParameter& net) {
  if (context_) return context_;
  if (is_unset(options_.device)) options_.device = Device::cpu();
  options_.precision = named_precision(options_, net, {});
  if (options_.precision == Precision::automatic)
    options_.precision = automatic_precision(options_.device);
  if (options_.precision == Precision::unset) options_.precision = Precision::fp32;
  if (options_.seed == kUnsetSeed) options_.seed = 0;
  return context_ = std::make_shared<RunContext>(options_);
}

}  // namespace cortado::framework
