#include "framework/net/context.hpp"

#include <algorithm>
#include <bit>
#include <set>

#include "framework/log_output.hpp"

namespace cortado::framework {
namespace {

constexpr size_t kStatusBytes = 4 * sizeof(int32_t);

// The counters in device memory. Each starts at a multiple of 16 bytes.
struct CounterWords {
  uint32_t key[4];
  alignas(16) int32_t pass;
  alignas(16) int32_t step;
  alignas(16) float rate;
};

size_t available_bytes(const RunOptions& options) {
  const Device& device = options.device;
  // CUDA needs some memory of its own for kernels and captured graphs.
  constexpr size_t kDriverBytes = size_t{256} << 20;
  size_t bytes = device.memory_bytes > 0 ? device.memory_bytes : SIZE_MAX;
  if (device.is_cuda() && device.index >= 0) {
    bytes = std::max(device.free_bytes(), kDriverBytes) - kDriverBytes;
  }
  return options.memory_limit > 0 ? std::min(bytes, options.memory_limit) : bytes;
}

int64_t largest_fitting_batch(int64_t too_large, RunOptions options, size_t available,
                              const MemoryProbe& need_at) {
  // Nothing is timed for a card that is only described.
  options.graph.plan.tune = false;
  if (options.device.is_cuda()) {
    options.device.index = -1;
    options.device.memory_bytes = std::max<size_t>(available, 1);
  }
  const QuietLog quiet;
  int64_t fits = 0;
  try {
    while (too_large - fits > 1) {
      const int64_t batch = (fits + too_large) / 2;
      (need_at(batch, options).fits() ? fits : too_large) = batch;
    }
  } catch (const Error&) {
    fits = -1;  // the net's shapes tie it to its batch size
  }
  return fits;
}

}  // namespace

void Routine::begin(const Author& author) {
  graph.set_label(author.label());
  authors.try_emplace(author.label(), author);
}

void Routine::use(const std::shared_ptr<Storage>& storage) {
  if (std::find(storages.begin(), storages.end(), storage) == storages.end()) {
    storages.push_back(storage);
  }
}

// For a card that is only described, nets can be recorded and compiled; the counters then live on
// the CPU.
RunContext::RunContext(const RunOptions& options)
    : options_(options),
      stream_(options.device.index < 0 ? Device::cpu() : options.device),
      parameters_(type(), options.memory_limit == 0),
      available_bytes_(available_bytes(options)),
      control_(std::make_shared<Storage>()),
      counter_words_(control_->add(Tensor::packed(DataType::i32, {sizeof(CounterWords) / 4}))),
      status_(control_->add(Tensor::packed(DataType::i32, {4}))),
      host_status_(Buffer::pinned(stream_.device(), kStatusBytes)),
      status_copied_(stream_.device()) {
  // Each counter is a buffer of its own to the graph; prepare() binds them into counter_words_.
  counters_ = {Tensor::packed(DataType::i32, {4}), Tensor::packed(DataType::i32, {1}),
               Tensor::packed(DataType::i32, {1}), Tensor::packed(DataType::f32, {1})};
  control_->allocate(stream_);
  host_status()[0] = 0;
}

DataType RunContext::type() const {
  switch (options_.precision) {
    case Precision::bf16: return DataType::bf16;
    case Precision::fp16: return DataType::f16;
    default: return DataType::f32;
  }
}

Math RunContext::math() const {
  return options_.precision == Precision::tf32 ? Math::tf32 : Math::exact;
}

Array RunContext::read(const Parameter& parameter) {
  parameters_.initialize(stream_, options_.seed);
  return parameters_.read(stream_, parameter);
}

void RunContext::write(const Parameter& parameter, const std::vector<float>& values) {
  parameters_.initialize(stream_, options_.seed);
  parameters_.write(stream_, parameter, values);
}

std::shared_ptr<Routine> RunContext::new_routine() {
  auto routine = std::make_shared<Routine>();
  routine->storages = {control_, parameters_.weights, parameters_.statistics};
  if (parameters_.stores_rounded()) {
    routine->use(parameters_.rounded);
  } else if (parameters_.rounded != parameters_.weights) {
    routine->begin({"weights"});
    routine->graph.add(assign(parameters_.rounded->front(), parameters_.weights->front()));
  }
  for (const Tensor& counter : {counters_.key, counters_.pass, counters_.step, counters_.rate}) {
    routine->graph.external(counter);
  }
  routines_.push_back(routine);
  return routine;
}

std::vector<std::shared_ptr<Routine>> RunContext::live_routines() {
  std::erase_if(routines_, [](const auto& routine) { return routine.expired(); });
  return {routines_.begin(), routines_.end()};
}

MemoryNeed RunContext::compile() {
  const auto routines = live_routines();
  std::set<const Storage*> counted;
  size_t fixed = reserved_bytes_, arena = 0;
  for (const auto& routine : routines) {
    for (const auto& storage : routine->storages) {
      if (counted.insert(storage.get()).second) fixed += storage->bytes();
    }
  }
  GraphOptions options = options_.graph;
  options.arena_limit =
      std::min(options.arena_limit, available_bytes_ - std::min(fixed, available_bytes_));
  for (const auto& routine : routines) {
    if (!routine->executable) {
      for (const auto& storage : routine->storages) storage->declare_external(routine->graph);
      options.plan.tune = options_.graph.plan.tune && !routine->same_on_all_ranks;
      routine->executable.emplace(routine->graph, options_.device, options);
    }
    arena = std::max(arena, routine->executable->arena_bytes());
  }
  return {fixed + arena, available_bytes_};
}

void RunContext::prepare() {
  if (const MemoryNeed need = compile(); !need.fits()) {
    throw Error(fmt::format("the net needs {} of memory, but {} is available; lower the batch size",
                            format_bytes(need.needed), format_bytes(need.available)),
                ErrorKind::out_of_memory);
  }
  parameters_.initialize(stream_, options_.seed);
  const auto routines = live_routines();
  size_t arena_bytes = 256;
  for (const auto& routine : routines) {
    arena_bytes = std::max(arena_bytes, routine->executable->arena_bytes());
  }
  if (arena_bytes > arena_.size()) {
    stream_.synchronize();
    ++activity_;
    for (const auto& routine : routines) routine->bound = false;
    arena_ = Buffer();
    arena_ = Buffer(options_.device, arena_bytes);
  }
  auto* words = static_cast<CounterWords*>(control_->address(counter_words_));
  for (const auto& routine : routines) {
    if (routine->bound) continue;
    Bindings bindings = {{counters_.key, &words->key},
                         {counters_.pass, &words->pass},
                         {counters_.step, &words->step},
                         {counters_.rate, &words->rate}};
    for (const auto& storage : routine->storages) {
      storage->allocate(stream_);
      storage->bind(bindings);
    }
    routine->executable->bind(bindings, arena_.data());
    routine->bound = true;
  }
}

void RunContext::prepare(int64_t batch, const MemoryProbe& need_at) {
  const MemoryNeed need = compile();
  if (!need.fits()) {
    const int64_t fits = largest_fitting_batch(batch, options_, need.available, need_at);
    throw Error(
        fmt::format("at batch {} the net needs {} of memory, but {} is available; {}", batch,
                    format_bytes(need.needed), format_bytes(need.available),
                    fits > 0 ? fmt::format("the largest batch that fits is {0} (-batch {0})", fits)
                    : fits == 0
                        ? "not even a batch of 1 fits beside the parameters and any test nets"
                        : "lower the batch size"),
        ErrorKind::out_of_memory);
  }
  log_info("Memory required: " + format_bytes(need.needed));
  prepare();
}

void RunContext::run(Routine& routine, std::optional<int> part) {
  if (!routine.bound) prepare();
  ++activity_;
  const std::pair<const Routine*, int64_t> now = {&routine, parameters_.weights->accesses() +
                                                                parameters_.rounded->accesses() +
                                                                parameters_.statistics->accesses()};
  if (std::exchange(prepared_for_, now) != now) routine.executable->refresh();
  if (part) return routine.executable->run(stream_, *part);
  routine.executable->run(stream_);
}

void RunContext::set_counters(const Counters& counters) {
  const CounterWords words{
      .key = {static_cast<uint32_t>(options_.seed), static_cast<uint32_t>(options_.seed >> 32),
              static_cast<uint32_t>(counters.pass), static_cast<uint32_t>(counters.first_sample)},
      .pass = static_cast<int32_t>(counters.pass),
      .step = static_cast<int32_t>(counters.step),
      .rate = counters.rate};
  ++activity_;
  stream_.copy(control_->address(counter_words_), &words, sizeof(words));
}

void RunContext::guard(Routine& routine, CheckRange check, Explain explain) {
  check.step = counters_.pass;
  check.status = status_;
  check.tag = next_tag_++;
  routine.explanations[static_cast<int>(check.tag)] = std::move(explain);
  routine.graph.add(check);
}

void RunContext::hold_updates(bool hold) {
  stream_.fill(control_->address(status_), hold ? 0xff : 0, kStatusBytes);
}

void RunContext::check_status() {
  int32_t status[4];
  stream_.copy(status, control_->address(status_), kStatusBytes);
  stream_.synchronize();
  if (status[0] <= 0) return;
  hold_updates(false);  // the caller has been told, and may go on with other input
  host_status()[0] = 0;
  for (const auto& routine : live_routines()) {
    if (const auto found = routine->explanations.find(status[0]);
        found != routine->explanations.end()) {
      throw Error(found->second(status[1], status[2], std::bit_cast<float>(status[3])));
    }
  }
}

void RunContext::poll_status() {
  status_copied_.synchronize();
  if (host_status()[0] > 0) check_status();
  stream_.copy(host_status(), control_->address(status_), kStatusBytes);
  status_copied_.record(stream_);
}

}  // namespace cortado::framework
