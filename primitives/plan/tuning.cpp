// Choosing by timing. The candidates run on scratch buffers, never on the caller's.
#include <algorithm>
#include <map>
#include <random>

#include "plan/choice.hpp"
#include "runtime/backend.hpp"
#include "runtime/cache_directory.hpp"
#include "runtime/numeric.hpp"

namespace cortado {
namespace {

// Random values for floating types, since zeros run faster than real data; 0 is a valid index.
Buffer scratch_operand(DataType type, size_t bytes, Stream& stream) {
  Buffer buffer(stream.device(), bytes);
  auto* data = static_cast<std::byte*>(buffer.data());
  stream.fill(data, 0, bytes);
  if (!is_floating(type)) return buffer;

  std::minstd_rand random;
  std::vector<float> values(4096);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  std::vector<std::byte> pattern(values.size() * size_of(type));
  from_floats(type, values.data(), pattern.data(), 1, std::ssize(values));
  stream.copy(data, pattern.data(), std::min(bytes, pattern.size()));
  for (size_t done = pattern.size(); done < bytes; done *= 2) {
    stream.copy(data + done, data, std::min(done, bytes - done));
  }
  return buffer;
}

double best_seconds(const Option& option, const Bindings& bindings, Stream& stream) {
  constexpr int kRounds = 4;
  constexpr double kRoundSeconds = 300e-6;
  const Buffer workspace(stream.device(), option.choice.workspace_bytes);
  const Kernel kernel = option.build();
  const int runs = static_cast<int>(std::clamp(kRoundSeconds / option.choice.seconds, 1.0, 20.0));
  const auto replay = backend(stream.device()).capture(stream, [&](Stream& on) {
    for (int i = 0; i < runs; ++i) kernel({bindings, workspace.data(), on});
  });
  Event start(stream.device());
  Event end(stream.device());
  double best = 1e30;
  for (int round = 0; round < kRounds; ++round) {
    start.record(stream);
    replay(stream);
    end.record(stream);
    best = std::min(best, end.seconds_since(start) / runs);
  }
  return best;
}

size_t time_options(const Problem& problem, const Device& device,
                    const std::vector<Option>& usable) {
  const DeviceScope scope(device);
  Stream stream(device);
  state_of(stream).internal = true;
  std::map<uint64_t, Tensor> wholes;  // by buffer
  for (const Operand& operand : problem.operands()) {
    const Tensor& view = operand.tensor;
    Tensor& whole = wholes.try_emplace(view.buffer, Tensor::packed(view.type, {1})).first->second;
    whole.buffer = view.buffer;
    const auto bytes = (view.offset + view.extent()) * size_of(view.type);
    whole.sizes[0] = std::max<int64_t>(whole.sizes[0], ceil_div(bytes, size_of(whole.type)));
  }
  std::vector<Buffer> buffers;
  Bindings bindings;
  for (const auto& [name, whole] : wholes) {
    bindings.bind(whole,
                  buffers.emplace_back(scratch_operand(whole.type, whole.bytes(), stream)).data());
  }
  std::vector<double> seconds;
  for (const Option& option : usable) {
    const bool fits = option.choice.workspace_bytes < device.free_bytes();
    seconds.push_back(fits ? best_seconds(option, bindings, stream) : 1e30);
  }
  return std::ranges::min_element(seconds) - seconds.begin();
}

// The line holds the alignments. The candidates stand for the limits that narrowed them.
std::string tuning_key(const Problem& problem, const Device& device,
                       const std::vector<Option>& usable) {
  std::string key = version() + "\n" + device.name + " x" + std::to_string(device.processors) +
                    "\n" + problem.to_string() + "\n";
  for (const Option& option : usable) key += option.choice.name() + " ";
  return key;
}

}  // namespace

std::optional<size_t> remembered_fastest(const Problem& problem, const Device& device,
                                         const std::vector<Option>& usable) {
  if (const auto winner = read_cache("tuning", tuning_key(problem, device, usable))) {
    for (size_t i = 0; i < usable.size(); ++i) {
      if (usable[i].choice.name() == *winner) return i;
    }
  }
  return std::nullopt;
}

size_t fastest_option(const Problem& problem, const Device& device,
                      const std::vector<Option>& usable) {
  if (const auto winner = remembered_fastest(problem, device, usable)) return *winner;
  try {
    const size_t fastest = time_options(problem, device, usable);
    write_cache("tuning", tuning_key(problem, device, usable), usable[fastest].choice.name());
    return fastest;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::out_of_memory) throw;
    return 0;  // no room for scratch operands: trust the cost model
  }
}

}  // namespace cortado
