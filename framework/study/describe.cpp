#include "framework/study/describe.hpp"

#include <algorithm>
#include <filesystem>

#include "data/random.hpp"
#include "framework/config/net_config.hpp"
#include "framework/log_output.hpp"
#include "framework/study/measure.hpp"
#include "framework/study/precision_gain.hpp"

namespace cortado::framework {

namespace {

const char* kind_of(const Step& step) {
  if (step.choice.engine == "cublas") return "cublas";
  const auto* pointwise = step.problem.as<Pointwise>();
  const auto copies = [](const Assignment& output) {
    return output.formula.function() == Function::tensor;
  };
  return pointwise && std::ranges::all_of(pointwise->outputs, copies) ? "copy" : "kernel";
}

std::vector<Choice> other_engines(const Step& step, const RunOptions& options) {
  PlanOptions plan = options.graph.plan;
  plan.engine.clear();
  std::set<std::string> seen = {step.choice.engine, "reference"};
  std::vector<Choice> others = list_choices(step.problem, options.device, plan);
  std::erase_if(others, [&](const Choice& choice) { return !seen.insert(choice.engine).second; });
  return others;
}

Launch launch_of(const Step& step, const Routine& routine, const RunOptions& options) {
  const Author& author = routine.authors.at(step.labels[0]);
  return {.layer = author.name,
          .backward = author.backward,
          .labels = step.labels,
          .primitive = step.problem.name(),
          .problem = step.problem.to_string(),
          .choice = step.choice,
          .others = other_engines(step, options),
          .notes = step.notes,
          .kind = kind_of(step),
          .beside = step.beside,
          .recomputed = step.recomputed,
          .flops = step.problem.flops(),
          .bytes = step.problem.bytes(),
          .floor_seconds = floor_seconds(step.problem, options.device),
          .seconds = step.choice.seconds};
}

// A preference that matches nothing is silently dropped by the graph, and a measurement would then
// seem to be of an engine that never ran.
void require_engines_used(const GraphOptions& options, const std::vector<Launch>& launches) {
  const auto runs = [&](const std::string& engine, const std::string& layer) {
    return std::ranges::any_of(launches, [&](const Launch& launch) {
      const auto names = [&](const std::string& label) {
        return label == layer || label == Author{layer, /*backward=*/true}.label();
      };
      return (launch.choice.engine == engine || launch.choice.name() == engine) &&
             (layer.empty() || std::ranges::any_of(launch.labels, names));
    });
  };
  const char* remedy = "without -engine, `cortado explain` lists the engines and their objections";
  require(options.plan.engine.empty() || runs(options.plan.engine, ""),
          "-engine {}: it runs nothing in this net; {}", options.plan.engine, remedy);
  for (const auto& [label, engine] : options.engines) {
    const bool forward = options.engines.contains(Author{label, /*backward=*/true}.label());
    require(!forward || runs(engine, label), "-engine {}={}: it runs nothing in that layer; {}",
            label, engine, remedy);
  }
}

double flop_rate(const RunOptions& options) {
  const Device& device = options.device;
  if (options.precision == Precision::fp32 || !device.is_cuda()) return device.fp32_flops;
  return device.tensor_flops / (options.precision == Precision::tf32 ? 2 : 1);
}

}  // namespace

std::string hash_of(const std::string& bytes) {
  return fmt::format("{:016x}", data::mix(0, bytes));
}

Subject::Subject(const StudySettings& settings)
    : source(net_source(settings.model, settings.weights,
                        settings.phase == "TEST" ? proto::TEST : proto::TRAIN, settings.run)),
      options(settled(run_options(settings.run), net)) {
  options.keep_gradients = settings.run.no_recompute;  // as in `cortado train`
}

std::string Subject::name() const {
  return net.name().empty() ? std::filesystem::path(net.origin()).stem().string() : net.name();
}

Config Subject::config() const {
  const Device& device = options.device;
  // What `auto` came to is compared by itself, so a net is the same net with it or without.
  proto::NetParameter hashed = net;
  if (hashed.precision() == "auto") hashed.clear_precision();
  return {.device = device.is_cuda()
                        ? device.name
                        : fmt::format("{} ({} threads)", device.name, device.processors),
          .precision = precision_name(options.precision),
          .phase = proto::Phase_Name(net.state().phase()),
          .batch = batch_size(net),
          .memory_limit = options.memory_limit,
          .net_hash = hash_of(net_text(hashed))};
}

StepRecord describe(const Subject& subject, TimedStep& step) {
  const RunOptions& options = subject.options;
  const MemoryNeed need = step.context().compile();
  if (!need.fits()) {
    log_warning(fmt::format("the net needs {} of memory, but {} is available",
                            format_bytes(need.needed), format_bytes(need.available)));
  }
  const Executable& executable = step.executable();
  StepRecord record{.name = subject.name(),
                    .config = subject.config(),
                    .bytes_per_second = options.device.bytes_per_second,
                    .flops_per_second = flop_rate(options),
                    .placements = executable.placements(),
                    .arena_bytes = executable.arena_bytes(),
                    .fixed_bytes = need.needed - executable.arena_bytes()};
  for (const proto::LayerParameter& layer : subject.net.layer()) {
    record.layers.push_back({layer.name(),
                             layer.type(),
                             {layer.bottom().begin(), layer.bottom().end()},
                             {layer.top().begin(), layer.top().end()}});
  }
  for (const Step& launch : executable.steps())
    record.launches.push_back(launch_of(launch, *step.pass().routine, options));
  require_engines_used(options.graph, record.launches);
  return record;
}

StepRecord plan_step(const StudySettings& settings) {
  const Subject subject(settings);
  TimedStep step(subject.net, subject.options);
  log_gain_of_auto(step.net());
  return describe(subject, step);
}

}  // namespace cortado::framework
