#include "framework/runtime.hpp"

#include <algorithm>
#include <bit>
#include <set>

#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

const std::vector<std::string> kPrecisions = {"fp32", "tf32", "bf16", "fp16"};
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

}  // namespace

Precision parse_precision(const std::string& name) {
  const auto found = std::find(kPrecisions.begin(), kPrecisions.end(), name);
  require(found != kPrecisions.end(), "there is no precision \"{}\"; the choices are {}", name,
          join(kPrecisions));
  return static_cast<Precision>(found - kPrecisions.begin());
}

std::string precision_name(Precision precision) { return kPrecisions[static_cast<int>(precision)]; }

void Program::use(const std::shared_ptr<Storage>& storage) {
  if (std::find(storages.begin(), storages.end(), storage) == storages.end()) {
    storages.push_back(storage);
  }
}

// For a card that is only described, nets can be recorded and compiled; the counters then live on
// the CPU.
Runtime::Runtime(const RunOptions& options)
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

DataType Runtime::type() const {
  switch (options_.precision) {
    case Precision::bf16: return DataType::bf16;
    case Precision::fp16: return DataType::f16;
    default: return DataType::f32;
  }
}

Math Runtime::math() const {
  return options_.precision == Precision::tf32 ? Math::tf32 : Math::exact;
}

std::shared_ptr<Program> Runtime::new_program() {
  auto program = std::make_shared<Program>();
  program->storages = {control_, parameters_.weights, parameters_.statistics};
  if (parameters_.stores_rounded()) {
    program->use(parameters_.rounded);
  } else if (parameters_.rounded != parameters_.weights) {
    program->graph.set_label("weights");
    program->graph.add(assign(parameters_.rounded->front(), parameters_.weights->front()));
  }
  for (const Tensor& counter : {counters_.key, counters_.pass, counters_.step, counters_.rate}) {
    program->graph.external(counter);
  }
  programs_.push_back(program);
  return program;
}

std::vector<std::shared_ptr<Program>> Runtime::live_programs() {
  std::erase_if(programs_, [](const auto& program) { return program.expired(); });
  return {programs_.begin(), programs_.end()};
}

MemoryNeed Runtime::compile() {
  const auto programs = live_programs();
  std::set<const Storage*> counted;
  size_t fixed = reserved_bytes_, arena = 0;
  for (const auto& program : programs) {
    for (const auto& storage : program->storages) {
      if (counted.insert(storage.get()).second) fixed += storage->bytes();
    }
  }
  GraphOptions options = options_.graph;
  options.arena_limit =
      std::min(options.arena_limit, available_bytes_ - std::min(fixed, available_bytes_));
  for (const auto& program : programs) {
    if (!program->executable) {
      for (const auto& storage : program->storages) storage->declare_external(program->graph);
      program->executable.emplace(program->graph, options_.device, options);
    }
    arena = std::max(arena, program->executable->arena_bytes());
  }
  return {fixed + arena, available_bytes_};
}

void Runtime::prepare() {
  if (const MemoryNeed need = compile(); !need.fits()) {
    throw Error(fmt::format("the net needs {} of memory, but {} is available; lower the batch size",
                            format_bytes(need.needed), format_bytes(need.available)),
                ErrorKind::out_of_memory);
  }
  parameters_.initialize(stream_, options_.seed);
  const auto programs = live_programs();
  size_t arena_bytes = 256;
  for (const auto& program : programs) {
    arena_bytes = std::max(arena_bytes, program->executable->arena_bytes());
  }
  if (arena_bytes > arena_.size()) {
    stream_.synchronize();
    for (const auto& program : programs) program->bound = false;
    arena_ = Buffer();
    arena_ = Buffer(options_.device, arena_bytes);
  }
  auto* words = static_cast<CounterWords*>(control_->address(counter_words_));
  for (const auto& program : programs) {
    if (program->bound) continue;
    Bindings bindings = {{counters_.key, &words->key},
                         {counters_.pass, &words->pass},
                         {counters_.step, &words->step},
                         {counters_.rate, &words->rate}};
    for (const auto& storage : program->storages) {
      storage->allocate(stream_);
      storage->bind(bindings);
    }
    program->executable->bind(bindings, arena_.data());
    program->bound = true;
  }
}

void Runtime::run(Program& program) {
  if (!program.bound) prepare();
  program.executable->run(stream_);
}

void Runtime::set_counters(const Counters& counters) {
  const CounterWords words{
      .key = {static_cast<uint32_t>(options_.seed), static_cast<uint32_t>(options_.seed >> 32),
              static_cast<uint32_t>(counters.pass), static_cast<uint32_t>(counters.first_sample)},
      .pass = static_cast<int32_t>(counters.pass),
      .step = static_cast<int32_t>(counters.step),
      .rate = counters.rate};
  stream_.copy(control_->address(counter_words_), &words, sizeof(words));
}

void Runtime::guard(Graph& graph, CheckRange check, Explain explain) {
  explanations_.push_back(std::move(explain));
  check.step = counters_.pass;
  check.status = status_;
  check.tag = std::ssize(explanations_);
  graph.add(check);
}

void Runtime::hold_updates(bool hold) {
  stream_.fill(control_->address(status_), hold ? 0xff : 0, kStatusBytes);
}

void Runtime::check_status() {
  int32_t status[4];
  stream_.copy(status, control_->address(status_), kStatusBytes);
  stream_.synchronize();
  if (status[0] <= 0) return;
  hold_updates(false);  // the caller has been told, and may go on with other input
  host_status()[0] = 0;
  throw Error(
      explanations_.at(status[0] - 1)(status[1], status[2], std::bit_cast<float>(status[3])));
}

void Runtime::poll_status() {
  status_copied_.synchronize();
  if (host_status()[0] > 0) check_status();
  stream_.copy(host_status(), control_->address(status_), kStatusBytes);
  status_copied_.record(stream_);
}

}  // namespace cortado::framework
