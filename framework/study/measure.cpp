#include "framework/study/measure.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "framework/log_output.hpp"
#include "framework/study/describe.hpp"
#include "framework/study/load.hpp"

namespace cortado::framework {

namespace {

constexpr int kWindows = 7;
// The first steps that load batches use up those that were made while nothing ran.
constexpr int kPrefetched = 6;

double seconds_of(const std::function<void()>& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// How many times something of this length fits into `seconds`, from `least` to `most`.
int repeats(double seconds, double each, int least, int most = 1'000'000) {
  return static_cast<int>(std::clamp<double>(seconds / each, least, most));
}

// Allocates, loads the first batch and runs it once, which on a GPU captures the graph.
void start(TimedStep& step) {
  step.prepare();
  step.net().load(step.pass(), {});
  step.queue({});
  step.context().check_status();
}

// Warms up, then returns a step's time in each of some windows that last about `seconds` together.
std::vector<double> time_windows(TimedStep& step, double seconds) {
  double each = step.time_replays(1, 1)[0];
  if (const int more = repeats(seconds / 5, each, 0); more > 0)
    each = step.time_replays(1, more)[0];
  return step.time_replays(repeats(seconds, each, 3, kWindows),
                           repeats(seconds / kWindows, each, 1));
}

// The same with a new batch for each step. Batches come in bursts, so a window holds several.
std::vector<double> time_fed_windows(TimedStep& step, double seconds) {
  const std::vector<LayerState>& layers = step.net().layers;
  require(!step.pass().feeds.empty() && std::ranges::none_of(layers, &LayerState::stands_in),
          "-feed times the net on its own data, and that is not there; name it with -set, or leave "
          "-feed out");
  int prefetched = kPrefetched;
  for (const LayerState& layer : layers) prefetched = std::max(prefetched, layer.prefetch);
  step.time_replays(1, prefetched, /*fed=*/true);
  const double each = step.time_replays(1, kPrefetched, /*fed=*/true)[0];
  const int length = repeats(seconds / kWindows, each, kPrefetched);
  return step.time_replays(repeats(seconds, each * length, 3, kWindows), length, /*fed=*/true);
}

// What an event between two launches adds to their times. It is taken from a chain of small kernels
// that has nothing to do with the net, so that the net's parts are not made to add up.
double event_cost(Stream& stream) {
  const Device& device = stream.device();
  if (!device.is_cuda()) return 0;
  constexpr int kLaunches = 64, kReplays = 16, kRepeats = 5;
  const Tensor x = Tensor::packed(DataType::f32, {1 << 18});
  Graph graph;
  graph.external(x);
  for (int i = 0; i < kLaunches; ++i) graph.add(assign(x, x + 1));
  Executable chain(graph, device, {.fuse = false, .overlap = false});
  const Buffer memory(device, x.bytes()), arena(device, chain.arena_bytes());
  stream.fill(memory.data(), 0, memory.size());
  chain.bind({{x, memory.data()}}, arena.data());
  std::vector<double> costs;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    Event begin(device), end(device);
    chain.run(stream);
    begin.record(stream);
    for (int i = 0; i < kReplays; ++i) chain.run(stream);
    end.record(stream);
    const double plain = end.seconds_since(begin) / (kReplays * kLaunches);
    costs.push_back(median(chain.time_steps(stream)) - plain);
  }
  return std::max(median(costs), 0.0);
}

// Gives each launch of the record its measured time. `timing.resident_step` must be set.
void time_launches(TimedStep& step, double seconds, StepRecord& record) {
  // Enough work to keep a GPU busy while the host captures the timed graph.
  constexpr double kLeadInSeconds = 0.02;
  Timing& timing = record.timing;
  const double each = timing.resident_step;
  const int lead_in =
      step.context().options().device.is_cuda() ? repeats(kLeadInSeconds, each, 1) : 0;
  const std::vector<double> times =
      step.time_launches(repeats(seconds, each * (1 + lead_in), 3, 15), lead_in);
  timing.event_cost = event_cost(step.context().stream());
  for (size_t i = 0; i < times.size(); ++i)
    record.launches[i].seconds = std::max(times[i] - timing.event_cost, 0.0);
  record.measured = true;
}

// Runs steps as training does, each on a new batch, and splits the stream's time between them.
void time_fed_steps(TimedStep& step, double seconds, Timing& timing) {
  struct Marks {
    Event arrived, loaded, finished;
  };
  Stream& stream = step.context().stream();
  const Device& device = stream.device();
  const int count = repeats(seconds, timing.resident_step, 3, 200);
  const int skipped = device.is_cuda() ? kPrefetched : 1;
  std::vector<Marks> marks;
  for (int i = 0; i < skipped + count; ++i)
    marks.push_back({Event(device), Event(device), Event(device)});
  std::vector<double> launching;
  for (int i = 0; i < skipped + count; ++i) {
    marks[i].arrived.record(stream);
    step.net().load(step.pass(), {.pass = i + 1});
    marks[i].loaded.record(stream);
    launching.push_back(seconds_of([&] { step.context().run(*step.pass().routine); }));
    marks[i].finished.record(stream);
  }
  step.context().check_status();

  // The quickest load waited for nothing, so it is the time of the copies alone.
  double copying = INFINITY, idle = 0, loading = 0, running = 0;
  for (const Marks& mark : marks)
    copying = std::min(copying, mark.loaded.seconds_since(mark.arrived));
  for (int i = skipped; i < skipped + count; ++i) {
    const auto span = [&](const char* name, const Event& from, const Event& to) {
      timing.spans.push_back({name, idle + loading + running, to.seconds_since(from)});
      return timing.spans.back().seconds;
    };
    idle += span("host", marks[i - 1].finished, marks[i].arrived);
    loading += span("load the batch", marks[i].arrived, marks[i].loaded);
    running += span("step", marks[i].loaded, marks[i].finished);
  }
  timing.step = marks.back().finished.seconds_since(marks[skipped - 1].finished) / count;
  timing.copies += copying;
  timing.data_wait = std::max(loading / count - copying, 0.0);
  timing.host = idle / count;
  // A GPU with nothing queued also waits while the host launches the graph.
  if (device.is_cuda())
    timing.host += std::clamp(running / count - timing.resident_step, 0.0, median(launching));
}

// What the second stream saves: the step is compiled again without it, and replayed.
double overlap_seconds(const Subject& subject, double seconds, double overlapped) {
  RunOptions options = subject.options;
  options.graph.overlap = false;
  const QuietLog quiet;
  TimedStep step(subject.net, options);
  start(step);
  return overlapped - median(time_windows(step, seconds));
}

// The start of each field of the batch now on the device.
std::string batch_hash(TimedStep& step) {
  constexpr size_t kBytes = 64 << 10;
  Stream& stream = step.context().stream();
  std::string all;
  for (const LayerState& layer : step.net().layers) {
    for (const Tensor& field : layer.fields) {
      std::string bytes(std::min<size_t>(field.bytes(), kBytes), 0);
      stream.copy(bytes.data(), layer.batch->address(field), bytes.size());
      stream.synchronize();
      all += bytes;
    }
  }
  return hash_of(all);
}

// Trains on the one batch, so that the loss depends on the gradients and not on which batch came
// last.
double loss_after_updates(TimedStep& step, float rate) {
  if (!step.trains()) return step.loss();
  for (int i = 0; i <= kSeededSteps; ++i)
    step.queue({.step = i, .rate = i < kSeededSteps ? rate : 0});
  const float loss = within(fmt::format("at -rate {:g}", rate), [&] { return step.loss(); });
  // Left to decay, the momentum would become denormal numbers, which slow a CPU down.
  for (const auto& history : step.trainer().histories()) history->clear(step.context().stream());
  return loss;
}

// Returns the size of the arena too.
std::pair<Stage, size_t> run_stage(const std::string& name, const proto::NetParameter& net,
                                   const RunOptions& options, double seconds) {
  reset_peak_memory(options.device.kind);
  TimedStep step(net, options);
  const MemoryNeed need = step.context().compile();
  Stage stage{
      .name = name, .peak_bytes = need.needed, .launches = step.executable().steps().size()};
  if (need.fits()) {
    start(step);
    stage.loss = step.loss();
    stage.seconds = median(time_windows(step, seconds));
    stage.peak_bytes = memory_use(options.device.kind).peak;
  }
  return {stage, step.executable().arena_bytes()};
}

}  // namespace

StepRecord profile_step(const StudySettings& settings) {
  const Subject subject(settings);
  const double share = settings.seconds / 4;
  StepRecord record;
  Timing& timing = record.timing;
  {
    TimedStep step(subject.net, subject.options);
    start(step);
    record = describe(subject, step);
    timing.resident_step = median(time_windows(step, share));
    time_launches(step, share, record);
    time_fed_steps(step, share, timing);
  }
  for (const Launch& launch : record.launches) {
    (launch.kind == "cublas" ? timing.cublas
     : launch.kind == "copy" ? timing.copies
                             : timing.kernels) += launch.seconds;
  }
  if (std::ranges::any_of(record.launches, &Launch::beside))
    timing.overlap = overlap_seconds(subject, share, timing.resident_step);
  constexpr double kTrusted = 0.05;
  if (const double share = timing.parts() / timing.step; std::abs(share - 1) > kTrusted) {
    log_warning(
        fmt::format("the parts add up to {:.0f}% of the step, so the times are unsteady; raise "
                    "-seconds, or use a quieter machine",
                    100 * share));
  }
  return record;
}

Benchmark run_benchmark(const StudySettings& settings) {
  const Subject subject(settings);
  const DeviceKind kind = subject.options.device.kind;
  reset_peak_memory(kind);
  TimedStep step(subject.net, subject.options);
  start(step);
  StepRecord record = describe(subject, step);
  Benchmark result{.name = record.name, .config = record.config, .first_loss = step.loss()};
  result.config.data_hash = batch_hash(step);
  result.config.rate = std::stod(fmt::format("{:g}", settings.rate));  // as it will read back
  result.loss = loss_after_updates(step, settings.rate);
  result.config.feed = settings.feed;
  const LoadMeter meter;
  const int64_t earlier = step.queued();
  result.windows = (settings.feed ? time_fed_windows : time_windows)(step, settings.seconds);
  if (kind != DeviceKind::cuda)
    result.cpu_seconds = meter.cpu_seconds() / static_cast<double>(step.queued() - earlier);
  // A GPU replays its steps whatever the host does.
  if (settings.feed || kind != DeviceKind::cuda) {
    result.load = meter.load();
    result.waiting = meter.waiting();
  }
  result.seconds = record.timing.resident_step = median(result.windows);
  result.spread = robust_deviation(result.windows);
  result.peak_bytes = memory_use(kind).peak;
  time_launches(step, settings.seconds / 5, record);
  step.context().check_status();
  result.primitives = shares_by_primitive(record.launches);
  result.layers = shares_by_layer(record.launches);
  return result;
}

Ablation run_ablation(const StudySettings& settings) {
  const RunSettings& run = settings.run;
  require(run.engine.empty() && !run.no_fusion && !run.no_reuse,
          "ablate sets -engine, -no_fusion and -no_reuse itself; leave them out");
  const Subject subject(settings);
  Ablation ablation{subject.name(), subject.config()};
  RunOptions options = subject.options;
  GraphOptions& graph = options.graph;
  size_t arena_bytes = 0;
  const auto add = [&](const std::string& name) {
    log_info("Timing " + name);
    // Later stages would only repeat the first one's warnings.
    std::optional<QuietLog> quiet;
    if (!ablation.stages.empty()) quiet.emplace();
    const auto [stage, arena] = run_stage(name, subject.net, options, settings.seconds);
    ablation.stages.push_back(stage);
    arena_bytes = arena;
  };
  options.memory_limit = 0;
  graph.plan.engine = "im2col";
  options.keep_gradients = true;
  graph.fuse = graph.reuse_memory = graph.overlap = graph.recompute = false;
  add("im2col + GEMM");
  graph.plan.engine.clear();
  add("+ implicit GEMM");
  graph.fuse = true;
  add("+ fusion");
  graph.reuse_memory = true;
  add("+ memory reuse");
  if (options.device.is_cuda() && !run.no_overlap) {
    graph.overlap = true;
    add("+ second stream");
  }
  options.memory_limit = run.memory_limit;
  if (run.memory_limit == 0) graph.arena_limit = arena_bytes / 2;
  add("+ recomputation");
  return ablation;
}

}  // namespace cortado::framework
