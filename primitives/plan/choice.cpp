#include "plan/choice.hpp"

#include <algorithm>
#include <mutex>
#include <set>

#include "cortado/require.hpp"
#include "plan/operation.hpp"

namespace cortado {
namespace {

// The reference as an engine, for checking a whole net against it.
Offer reference_engine(const Problem& problem, const Device& /*device*/) {
  return offer(1e-8 * (problem.flops() + problem.bytes()), [problem](const Arguments& arguments) {
    const std::vector<Operand> operands = problem.operands();
    Values values;
    for (const auto& [name, tensor, access] : operands) {
      if (access != Access::write)
        load_doubles(tensor, arguments.data(tensor), values[tensor].data());
    }
    run_reference(problem, values);
    for (const auto& [name, tensor, access] : operands) {
      if (access != Access::read)
        store_doubles(tensor, values[tensor].data(), arguments.data(tensor));
    }
  });
}

// True if the problem has outputs and all of them are empty.
bool writes_nothing(const Problem& problem) {
  std::vector<Operand> outputs = problem.operands();
  std::erase_if(outputs, [](const Operand& operand) { return operand.access == Access::read; });
  return !outputs.empty() &&
         std::ranges::all_of(outputs, [](const Operand& o) { return o.tensor.count() == 0; });
}

std::string objection(const Engine<Problem>& engine, const Candidate& candidate,
                      const Choice& choice, const PlanOptions& options) {
  const bool named = options.engine == engine.name || options.engine == choice.name();
  if (!options.engine.empty() && !named) return "another engine was asked for";
  if (engine.by_name_only && !named) return kOnlyByName;
  if (options.deterministic && !candidate.deterministic) return "its sums have no fixed order";
  if (candidate.workspace_bytes > options.workspace_limit) {
    return fmt::format("it needs {} bytes of workspace, and the limit is {}",
                       candidate.workspace_bytes, options.workspace_limit);
  }
  return "";
}

// Has the option say, in its choice and on stderr when it is first built, what it stands in for.
void add_warning(Option& option, const Problem& problem, const std::string& failure) {
  option.choice.warning =
      fmt::format("{} may be far slower than {}", option.choice.engine, failure);
  option.build = [build = std::move(option.build), warning = option.choice.warning, problem] {
    static std::mutex mutex;
    static std::set<std::string> given;
    if (const std::lock_guard lock(mutex); given.insert(warning).second)
      fmt::print(stderr, "warning: {} (first met in {})\n", warning, problem.to_string());
    return build();
  };
}

[[noreturn]] void refuse(const Problem& problem, const Device& device, const PlanOptions& options,
                         const std::vector<Option>& all) {
  std::string message = fmt::format("{} cannot run this on {}: {}",
                                    options.engine.empty() ? "the engines" : options.engine,
                                    device.name, problem.to_string());
  for (const Option& option : all) {
    message += fmt::format("\n  {}: {}", option.choice.name(), option.choice.declined);
  }
  if (!options.engine.empty()) message += "\nname another engine, or none";
  throw Error(message, ErrorKind::unsupported);
}

}  // namespace

std::vector<Option> list_options(const Problem& problem, const Device& device,
                                 const PlanOptions& options) {
  problem.validate();
  if (writes_nothing(problem)) return {{{.engine = "none"}, ready([](const Arguments&) {})}};

  std::vector<Engine<Problem>> engines = problem.operation().engines;
  if (problem.operation().reference) {
    engines.push_back({"reference", DeviceKind::cpu, reference_engine, true});
  }
  std::vector<Option> all;
  std::string failure;
  for (const Engine<Problem>& engine : engines) {
    if (engine.device != device.kind) continue;
    Offer offered = engine.offer(problem, device);
    if (offered.candidates.empty()) {
      const std::string reason = offered.declined.empty() ? "nothing fits" : offered.declined;
      all.push_back({{.engine = engine.name, .declined = reason}});
      if (offered.failed) failure = fmt::format("{}, which cannot run: {}", engine.name, reason);
    }
    for (Candidate& candidate : offered.candidates) {
      Choice choice{engine.name, candidate.config, candidate.seconds, candidate.workspace_bytes};
      choice.declined = objection(engine, candidate, choice, options);
      all.push_back({std::move(choice), std::move(candidate.build), std::move(candidate.text)});
    }
  }
  for (Option& option : all) {
    if (failure.empty() || !option.choice.declined.empty()) continue;
    // One that is near the floor has lost nothing.
    if (option.choice.seconds > 2 * (floor_seconds(problem, device) + 2 * kLaunchSeconds))
      add_warning(option, problem, failure);
  }
  std::ranges::stable_sort(all, {}, [](const Option& option) {
    return std::pair(!option.choice.declined.empty(), option.choice.seconds);
  });
  return all;
}

Option choose(const Problem& problem, const Device& device, const PlanOptions& options) {
  std::vector<Option> all = list_options(problem, device, options);
  if (all.empty() || !all.front().choice.declined.empty()) refuse(problem, device, options, all);
  if (!options.tune || options.deterministic || device.index < 0) return all.front();
  // The cost model is never this far out, and timing a general engine can take seconds.
  const double hopeless = 4 * all.front().choice.seconds;
  std::erase_if(all, [&](const Option& option) {
    return !option.choice.declined.empty() || option.choice.seconds > hopeless;
  });
  return all[all.size() == 1 ? 0 : fastest_option(problem, device, all)];
}

std::vector<Choice> list_choices(const Problem& problem, const Device& device,
                                 const PlanOptions& options) {
  std::vector<Choice> choices;
  for (Option& option : list_options(problem, device, options)) {
    choices.push_back(std::move(option.choice));
  }
  return choices;
}

double floor_seconds(const Problem& problem, const Device& device) {
  const auto& rate = problem.operation().flop_rate;
  return std::max(problem.flops() / (rate ? rate(problem, device) : device.fp32_flops),
                  problem.bytes() / device.bytes_per_second);
}

}  // namespace cortado
