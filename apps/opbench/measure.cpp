#include "opbench/measure.hpp"

#include <algorithm>
#include <cmath>

#include "cortado/require.hpp"
#include "opbench/timing.hpp"
#include "verify/verify.hpp"

namespace cortado::opbench {
namespace {

constexpr int kSamples = 64;

double microseconds(double seconds) { return std::round(seconds * 1e8) / 100; }

// Enough copies of the operands to overflow the cache twice, within reason.
int count_copies(const Problem& problem, const Device& device) {
  if (!device.is_cuda()) return 1;
  return static_cast<int>(
      std::clamp(std::ceil(2.0 * device.cache_bytes / problem.bytes()), 1.0, 6.0));
}

// A share of an output's largest value, for operations that come with no tolerance of their own.
double general_tolerance(const Problem& problem) {
  const bool narrow = std::ranges::any_of(problem.operands(), [](const Operand& operand) {
    return operand.tensor.type == DataType::bf16 || operand.tensor.type == DataType::f16;
  });
  return narrow ? 1e-2 : problem.to_string().find("math=tf32") != std::string::npos ? 2e-3 : 1e-4;
}

// Runs and checks plans. A convolution is checked against samples of the definition. Any other
// operation is checked against its reference if that takes only seconds, and otherwise against
// samples from its most general engine.
class Runner {
 public:
  Runner(const Problem& problem, const MeasureOptions& options, Stream& stream)
      : problem_(problem),
        check_(options.check),
        stream_(stream),
        workload_(problem, stream, count_copies(problem, stream.device())) {
    if (!check_) return;
    if (verify::ConvSamples::accepts(problem)) {
      samples_.emplace(problem, workload_, kSamples);
    } else if (problem.flops() < 2e9 && problem.bytes() < 128e6) {
      verify::Case test_case = {problem, {}, general_tolerance(problem)};
      for (const auto& [name, tensor, access] : problem.operands()) {
        // Values that make sense as labels, indices, variances and rates.
        if (!is_floating(tensor.type)) test_case.fillers[name] = verify::integers(0, 1);
        if (const double spread = verify::spread_of(problem, {name, tensor}); spread != 1) {
          test_case.fillers[name] = verify::uniform(-spread, spread);
        }
        if (is_floating(tensor.type) && tensor.rank() <= 1) {
          test_case.fillers[name] = verify::uniform(0.25, 1);
        }
      }
      trial_.emplace(test_case, stream.device());
    }
  }

  const verify::Workload& workload() const { return workload_; }

  // Fills in the fields that a row and a candidate share.
  void measure(const Plan& plan, Json& to) {
    to["engine"] = plan.choice().name();
    to["workspace_bytes"] = plan.workspace_bytes();
    to["estimate_us"] = microseconds(plan.choice().seconds);
    run(plan);
    if (const std::string fault = check(plan, to); !fault.empty()) {
      to["check"] = "wrong";
      to["fault"] = fault;
      return;
    }
    to["us"] = microseconds(time_replays(
        [&](int copy, Stream& on) { plan.run(workload_.bindings(copy), workspace_.data(), on); },
        workload_.copies(), stream_));
  }

 private:
  void run(const Plan& plan) {
    if (workspace_.size() < plan.workspace_bytes()) {
      workspace_ = Buffer(stream_.device(), plan.workspace_bytes());
    }
    workload_.reset_outputs();
    plan.run(workload_.bindings(), workspace_.data(), stream_);
    stream_.synchronize();
  }

  std::string check(const Plan& plan, Json& to) {
    to["check"] = "ok";
    if (samples_) return samples_->check(workload_);
    if (trial_) return trial_->run(plan);
    std::vector<Choice> others = list_choices(problem_, stream_.device());
    std::erase_if(others, [&](const Choice& other) {
      return !other.declined.empty() || other.engine == plan.choice().engine;
    });
    if (check_ && !others.empty()) return compare_with(others.back().engine);
    to["check"] = "unchecked";
    return "";
  }

  std::vector<std::vector<float>> sample_outputs() const {
    std::vector<std::vector<float>> outputs;
    std::mt19937_64 random;
    for (const auto& [name, tensor, access] : problem_.operands()) {
      if (access == Access::read || !is_floating(tensor.type) || tensor.count() == 0) continue;
      std::vector<int64_t> offsets(kSamples);
      for (int64_t& offset : offsets) {
        for (int axis = 0; axis < tensor.rank(); ++axis) {
          offset += static_cast<int64_t>(random() % tensor.sizes[axis]) * tensor.strides[axis];
        }
      }
      outputs.push_back(workload_.read(tensor, offsets));
    }
    return outputs;
  }

  std::string compare_with(const std::string& engine) {
    const std::vector<std::vector<float>> got = sample_outputs();
    run(Plan(problem_, stream_.device(), {.engine = engine}));
    const std::vector<std::vector<float>> want = sample_outputs();
    for (size_t output = 0; output < want.size(); ++output) {
      double largest = 0;
      for (const float value : want[output]) largest = std::fmax(largest, std::abs(value));
      for (int i = 0; i < kSamples; ++i) {
        const float ours = got[output][i];
        const float theirs = want[output][i];
        if (ours == theirs || (std::isnan(ours) && std::isnan(theirs))) continue;
        if (std::abs(ours - theirs) <= general_tolerance(problem_) * largest) continue;
        return fmt::format("a result is {:.8g}, where {} gives {:.8g}", ours, engine, theirs);
      }
    }
    return "";
  }

  const Problem& problem_;
  bool check_;
  Stream& stream_;
  verify::Workload workload_;
  Buffer workspace_;
  std::optional<verify::ConvSamples> samples_;
  std::optional<verify::Trial> trial_;
};

void measure_candidates(const Plan& chosen, const MeasureOptions& options, const Device& device,
                        Runner& runner, Json& row) {
  const Problem& problem = chosen.problem();
  const std::vector<Choice> choices = list_choices(problem, device, options.plan);
  row["candidates"] = Json::array();
  for (const Choice& choice : choices) {
    if (!choice.declined.empty()) continue;
    if (choice.seconds > options.candidates_within * choices[0].seconds) continue;
    Json& candidate = row["candidates"].emplace_back();
    if (choice.name() != chosen.choice().name()) {
      runner.measure(Plan(problem, device, {.engine = choice.name()}), candidate);
      continue;
    }
    for (const char* field : {"engine", "workspace_bytes", "estimate_us", "check", "us"}) {
      if (row.contains(field)) candidate[field] = Json(row[field]);
    }
  }
}

}  // namespace

Json start_row(const Entry& entry) {
  return {{"set", entry.set},
          {"name", entry.name},
          {"problem", entry.line},
          {"count", entry.count},
          {"first_layer", entry.first_layer}};
}

void measure(const Entry& entry, const MeasureOptions& options, Stream& stream, Json& row) {
  const Device& device = stream.device();
  const Problem problem = Problem::parse(entry.line);
  const Plan plan(problem, device, options.plan);
  row["operation"] = problem.name();
  row["flops"] = problem.flops();
  row["bytes"] = problem.bytes();
  row["floor_us"] = microseconds(floor_seconds(problem, device));
  Runner runner(problem, options, stream);
  runner.measure(plan, row);
  if (options.candidates_within > 0) measure_candidates(plan, options, device, runner, row);
  if (!options.with_peer || !device.is_cuda()) return;
  try {
    if (const auto peer = time_peer(problem, runner.workload(), stream, options.peer)) {
      row["cudnn_us"] = microseconds(peer->seconds);
      row["cudnn_workspace_bytes"] = peer->workspace_bytes;
    }
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::device) throw;
    row["cudnn_error"] = error.what();
  }
}

bool has_failed(const Json& row) {
  return row.contains("error") || row.contains("fault") ||
         std::ranges::any_of(row.value("candidates", Json::array()), has_failed);
}

}  // namespace cortado::opbench
