// Running a compiled graph.
#include <algorithm>
#include <atomic>
#include <future>
#include <optional>

#include "cortado/background.hpp"
#include "cortado/require.hpp"
#include "graph/compile.hpp"
#include "plan/trace.hpp"
#include "runtime/backend.hpp"
#include "runtime/parallel.hpp"

namespace cortado {
namespace {

// For run_at(). A capture costs about as much as ten runs' launches, and is never given up.
constexpr int kVisitsToCapture = 3;
constexpr int kMostCaptures = 32;
constexpr size_t kMostVisits = 256;

}  // namespace

struct Executable::State {
  Device device;
  PlanOptions plan_options;
  Graph declarations;                    // which buffers are external or kept
  std::vector<Tensor> external_tensors;  // a view of each external buffer
  int parts = 1;
  Schedule schedule;
  Schedule preparations;

  // From bind() on.
  std::vector<Plan> plans;
  std::vector<Plan> preparation_plans;
  bool prepared = false;
  Bindings bindings;
  std::byte* arena = nullptr;
  bool bound = false;
  std::vector<Stream> streams;           // the main one and the second, for capturing
  std::vector<Backend::Replay> replays;  // by part; the last is all of them
  Backend::Replay preparation_replay;

  std::map<int, Handle> marks;  // events, by step
  std::optional<Stream> marked_work;

  // From run_at() on.
  struct Visit {
    int count = 0;
    Backend::Replay replay;
  };
  std::map<std::pair<int, std::vector<void*>>, Visit> visits;  // by part and addresses
  int captures = 0;

  Stream new_stream(bool urgent, bool internal = true) const {
    Stream stream = urgent ? urgent_stream(device) : Stream(device);
    state_of(stream).internal = internal;
    return stream;
  }

  void open_streams(bool internal) {
    if (!streams.empty()) return;
    // The main stream is the critical path, so its blocks go first.
    for (const bool urgent : {true, false}) streams.push_back(new_stream(urgent, internal));
  }

  std::vector<Plan> build_plans(const std::vector<Step>& steps) const {
    std::vector<std::optional<Plan>> built(steps.size());
    // Building may compile a kernel, which takes a core up to a few seconds. A thread that needs
    // one which another is compiling waits, so there are several threads for each core.
    std::atomic<size_t> next = 0;
    const auto build = [&] {
      for (size_t i = next++; i < built.size(); i = next++) {
        PlanOptions options = plan_options;
        options.engine = steps[i].choice.name();
        options.tune = false;
        built[i].emplace(steps[i].problem, device, options);
      }
    };
    std::vector<std::future<void>> helpers(
        device.is_cuda() ? std::min<size_t>(size_t{4} * cpu_threads(), built.size() / 4) : 0);
    for (std::future<void>& helper : helpers) helper = std::async(std::launch::async, build);
    build();
    for (std::future<void>& helper : helpers) helper.get();
    std::vector<Plan> all;
    all.reserve(built.size());
    for (std::optional<Plan>& plan : built) all.push_back(std::move(*plan));
    return all;
  }

  // The addresses of all that one part uses, or all parts for -1.
  Bindings place(const Bindings& externals, void* memory, int part) const {
    require(memory != nullptr || schedule.arena_bytes == 0,
            "the graph needs an arena of {} bytes, not null", schedule.arena_bytes);
    require(
        schedule.arena_bytes == 0 || reinterpret_cast<uintptr_t>(memory) % kMemoryAlignment == 0,
        "the arena is at {}; align it to {} bytes", memory, kMemoryAlignment);
    Bindings all = externals;
    const auto place_operands = [&](const Step& step) {
      for (const auto& [name, tensor, access] : step.problem.operands()) {
        if (declarations.is_external(tensor)) {
          require(externals.contains(tensor), "{}: {}'s {} is external but has no address; bind it",
                  step.labels[0], step.problem.name(), name);
          continue;
        }
        const size_t offset =
            schedule.offsets.at(tensor.buffer) + tensor.offset * size_of(tensor.type);
        all.bind(tensor, static_cast<std::byte*>(memory) + offset);
      }
    };
    std::ranges::for_each(preparations.steps, place_operands);
    for (const Step& step : schedule.steps) {
      if (part < 0 || step.part == part) place_operands(step);
    }
    return all;
  }

  void run_step(int i, Stream& stream) const {
    const ProfilerRange range(schedule.steps[i].labels[0]);
    plans[i].run(bindings, arena + schedule.workspace_offsets[i], stream);
  }

  // Queues one part, or all for -1. A step on the second stream starts after all the main stream's
  // earlier steps, and the main stream waits for it at its join.
  void queue(int part, Stream& main) {
    std::vector<std::pair<int, Event>> pending;  // each step's join and the event that follows it
    const auto join_up_to = [&](int step) {
      // The second stream runs in order, so its latest step that is due covers the earlier ones.
      const auto due = std::find_if(pending.rbegin(), pending.rend(),
                                    [&](const auto& entry) { return entry.first <= step; });
      if (due == pending.rend()) return;
      main.wait(due->second);
      pending.erase(pending.begin(), due.base());
    };
    bool main_advanced = true;
    for (int i = 0; i < std::ssize(plans); ++i) {
      if (part >= 0 && schedule.steps[i].part != part) continue;
      if (schedule.steps[i].beside) {
        Stream& second = streams[1];
        if (std::exchange(main_advanced, false)) {
          Event fork(device);
          fork.record(main);
          second.wait(fork);
        }
        run_step(i, second);
        pending.emplace_back(schedule.joins[i], Event(device)).second.record(second);
      } else {
        join_up_to(i);
        run_step(i, main);
        main_advanced = true;
      }
      if (marks.contains(i)) {
        join_up_to(INT32_MAX);
        backend(device).record_when_replayed(marks.at(i).get(), main.native());
      }
    }
    join_up_to(INT32_MAX);
  }

  void require_ready(const Stream& stream) const {
    require(bound, "the graph has no addresses yet; call bind() before running it");
    require_device(stream);
  }

  void require_device(const Stream& stream) const {
    require(stream.device().kind == device.kind && stream.device().index == device.index,
            "the graph is compiled for {}, but the stream is on {}", device.name,
            stream.device().name);
  }

  void require_part(int part) const {
    require(part >= 0 && part < parts, "the graph has {} parts, so no part {}", parts, part);
  }

  Visit& visit(const Bindings& externals, void* memory, int part) {
    std::vector<void*> addresses = {memory};
    for (const Tensor& tensor : external_tensors)
      addresses.push_back(externals.contains(tensor) ? externals[tensor] : nullptr);
    if (visits.size() >= kMostVisits)
      std::erase_if(visits, [](const auto& entry) { return !entry.second.replay; });
    return visits[{part, std::move(addresses)}];
  }

  void prepare(Stream& stream) {
    if (prepared || preparation_plans.empty()) return;
    if (!preparation_replay) {
      preparation_replay = backend(device).capture(streams[0], [this](Stream& on) {
        for (size_t i = 0; i < preparation_plans.size(); ++i)
          preparation_plans[i].run(bindings, arena + preparations.workspace_offsets[i], on);
      });
    }
    preparation_replay(stream);
    prepared = true;
  }

  void run(int part, Stream& stream) {
    require_ready(stream);
    const DeviceScope scope(device);
    // Preparing overwrites what an earlier part has left in the arena.
    if (part <= 0) prepare(stream);
    Backend::Replay& replay = replays[part < 0 ? parts : part];
    if (!replay) replay = scope->capture(streams[0], [this, part](Stream& on) { queue(part, on); });
    replay(stream);
  }
};

Executable::Executable(const Graph& graph, const Device& device, const GraphOptions& options)
    : state_(new State{.device = device, .plan_options = options.plan, .parts = graph.parts()}) {
  Schedules compiled = compile(graph, device, options);
  state_->schedule = std::move(compiled.each_run);
  state_->preparations = std::move(compiled.once);
  for (const Graph::Entry& node : graph.nodes()) {
    for (const Operand& operand : node.problem.operands()) {
      if (graph.is_external(operand.tensor) && !state_->declarations.is_external(operand.tensor)) {
        state_->declarations.external(operand.tensor);
        state_->external_tensors.push_back(operand.tensor);
      }
      if (graph.is_kept(operand.tensor)) state_->declarations.keep(operand.tensor);
    }
  }
}

Executable::Executable(Executable&&) noexcept = default;
Executable& Executable::operator=(Executable&&) noexcept = default;
Executable::~Executable() = default;

const std::vector<Step>& Executable::steps() const { return state_->schedule.steps; }
const std::vector<Step>& Executable::preparations() const { return state_->preparations.steps; }
const std::vector<Placement>& Executable::placements() const { return state_->schedule.placements; }
size_t Executable::arena_bytes() const { return state_->schedule.arena_bytes; }

void Executable::build() {
  if (!state_->plans.empty()) return;
  state_->preparation_plans = state_->build_plans(preparations());
  state_->plans = state_->build_plans(steps());
}

void Executable::bind(const Bindings& externals, void* arena) {
  State& state = *state_;
  Bindings bindings = state.place(externals, arena, -1);
  build();
  state.open_streams(/*internal=*/true);
  state.bindings = std::move(bindings);
  state.arena = static_cast<std::byte*>(arena);
  state.replays.assign(state.parts + 1, nullptr);
  state.preparation_replay = nullptr;
  state.prepared = false;
  state.bound = true;
}

void Executable::refresh() { state_->prepared = false; }

void* Executable::address(const Tensor& tensor) const {
  require(state_->bound, "the graph has no addresses yet; call bind() first");
  require(!state_->schedule.offsets.contains(tensor.buffer) || state_->declarations.is_kept(tensor),
          "{} is virtual, so its memory is reused; keep() it before compiling", to_string(tensor));
  return state_->bindings[tensor];
}

void Executable::run(Stream& stream) { state_->run(-1, stream); }

void Executable::run(Stream& stream, int part) {
  state_->require_part(part);
  state_->run(part, stream);
}

void Executable::run_at(const Bindings& externals, void* arena, Stream& stream, int part,
                        bool may_capture) {
  State& state = *state_;
  state.require_part(part);
  state.require_device(stream);
  require(!state.bound, "the graph is bound to its addresses; call run()");
  require(preparations().empty(),
          "a graph with frozen tensors needs one arena; call bind() and run()");
  build();
  const DeviceScope scope(state.device);
  State::Visit* visit = may_capture ? &state.visit(externals, arena, part) : nullptr;
  if (visit != nullptr && visit->replay) return visit->replay(stream);

  const auto move_in = [&state, bindings = state.place(externals, arena, part), arena] {
    state.bindings = bindings;
    state.arena = static_cast<std::byte*>(arena);
  };
  if (visit != nullptr && ++visit->count >= kVisitsToCapture && state.captures < kMostCaptures) {
    ++state.captures;
    state.open_streams(/*internal=*/false);  // since these graphs may run at once
    visit->replay = scope->capture(state.streams[0], [&state, move_in, part](Stream& on) {
      move_in();
      state.queue(part, on);
    });
    return visit->replay(stream);
  }
  move_in();
  for (int i = 0; i < std::ssize(state.plans); ++i) {
    if (steps()[i].part == part) state.run_step(i, stream);
  }
}

void Executable::mark(const std::vector<int>& steps) {
  State& state = *state_;
  for (const int step : steps) {
    require(step >= 0 && step < std::ssize(state.schedule.steps),
            "the graph has {} steps, so no step {}", state.schedule.steps.size(), step);
    state.marks.try_emplace(step, DeviceScope(state.device)->create_event());
  }
  if (!state.marked_work) state.marked_work = state.new_stream(true);
  std::ranges::fill(state.replays, nullptr);
}

Stream& Executable::stream_after(int step) {
  State& state = *state_;
  require(state.marks.contains(step), "step {} has no mark; call mark() before running", step);
  DeviceScope(state.device)->wait(state.marked_work->native(), state.marks.at(step).get());
  return *state.marked_work;
}

std::vector<double> Executable::time_steps(Stream& stream) {
  State& state = *state_;
  state.require_ready(stream);
  const DeviceScope scope(state.device);
  state.prepare(stream);
  const int count = static_cast<int>(steps().size());
  std::vector<Handle> marks(count + 1);
  for (Handle& mark : marks) mark = scope->create_event();
  // Captured, so that the times hold none of the host's delays in launching.
  const auto replay = scope->capture(state.streams[0], [&](Stream& on) {
    for (int i = 0; i <= count; ++i) {
      scope->record_when_replayed(marks[i].get(), on.native());
      if (i < count) state.run_step(i, on);
    }
  });
  replay(stream);
  stream.synchronize();
  std::vector<double> seconds(count);
  for (int i = 0; i < count; ++i)
    seconds[i] = scope->seconds_between(marks[i].get(), marks[i + 1].get());
  return seconds;
}

}  // namespace cortado
