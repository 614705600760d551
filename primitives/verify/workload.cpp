#include "verify/workload.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <random>

#include "cortado/require.hpp"
#include "plan/reference.hpp"
#include "runtime/numeric.hpp"

namespace cortado::verify {
namespace {

// Each operand's pattern has a prime length of its own, so no shift of one lines up with another.
constexpr int64_t kPatternLengths[] = {262147, 262151, 262153, 262187, 262193};

const std::vector<float>& random_pattern(DataType type, size_t operand, double spread) {
  static std::mutex mutex;
  static std::map<std::tuple<DataType, int64_t, double>, std::vector<float>> patterns;
  const std::lock_guard lock(mutex);
  const int64_t length = kPatternLengths[operand % std::size(kPatternLengths)];
  std::vector<float>& pattern = patterns[{type, length, spread}];
  if (pattern.empty()) {
    pattern.resize(length);
    if (!is_floating(type)) return pattern;
    std::mt19937 random(length);
    for (float& value : pattern) value = round_to(type, spread * (random() * 0x1p-31 - 1));
  }
  return pattern;
}

}  // namespace

double spread_of(const Problem& problem, const Operand& operand) {
  const bool is_weight = operand.name == "u" || operand.name == "w" || operand.name == "w_inner";
  if (!problem.name().starts_with("rnn_") || !is_weight) return 1;
  return 0.5 / std::sqrt(std::max<double>(operand.tensor.sizes.back(), 1));
}

Workload::Workload(const Problem& problem, Stream& stream, int copies)
    : stream_(stream), bindings_(copies) {
  for (const Operand& operand : problem.operands()) {
    const Tensor& tensor = operand.tensor;
    require(!bindings_[0].contains(tensor), "{} shares its buffer with another operand",
            operand.name);
    // No better aligned than the tensor promises, unless that is all that an engine may rely on.
    const size_t start = tensor.buffer_alignment % 16 + tensor.offset * size_of(tensor.type);
    const size_t pitch = round_up(start + tensor.bytes() + 1, 256);
    const Memory& memory = memory_.emplace_back(
        Memory{operand, &random_pattern(tensor.type, memory_.size(), spread_of(problem, operand)),
               Buffer(stream.device(), pitch * copies)});
    for (int copy = 0; copy < copies; ++copy) {
      void* data = static_cast<std::byte*>(memory.buffer.data()) + copy * pitch + start;
      bindings_[copy].bind(tensor, data);
      if (operand.access == Access::write) continue;
      if (copy == 0) {
        fill(memory, data);
      } else {
        stream.copy(data, bindings_[0][tensor], tensor.bytes());
      }
    }
  }
}

void Workload::fill(const Memory& memory, void* to) const {
  const Tensor& tensor = memory.operand.tensor;
  const int64_t count = std::min(tensor.extent(), std::ssize(*memory.pattern));
  std::vector<std::byte> first(count * size_of(tensor.type));
  from_floats(tensor.type, memory.pattern->data(), first.data(), 1, count);
  stream_.copy(to, first.data(), first.size());
  for (size_t done = first.size(); done < tensor.bytes(); done *= 2) {
    stream_.copy(static_cast<std::byte*>(to) + done, to, std::min(done, tensor.bytes() - done));
  }
}

void Workload::reset_outputs() {
  for (const Memory& memory : memory_) {
    const Tensor& tensor = memory.operand.tensor;
    if (memory.operand.access == Access::update) fill(memory, bindings_[0][tensor]);
    if (memory.operand.access == Access::write) {
      stream_.fill(bindings_[0][tensor], 0xff, tensor.bytes());
    }
  }
}

const std::vector<float>& Workload::pattern(const Tensor& tensor) const {
  for (const Memory& memory : memory_) {
    if (memory.operand.tensor.buffer == tensor.buffer) return *memory.pattern;
  }
  fail("{} is not an operand of this workload", to_string(tensor));
}

std::vector<float> Workload::read(const Tensor& tensor, const std::vector<int64_t>& offsets) const {
  const size_t bytes = size_of(tensor.type);
  // Gathered on the device, since each copy to the host would wait for it.
  const Buffer gathered(stream_.device(), offsets.size() * bytes);
  const auto* data = static_cast<const std::byte*>(bindings_[0][tensor]);
  for (size_t i = 0; i < offsets.size(); ++i) {
    stream_.copy(static_cast<std::byte*>(gathered.data()) + i * bytes, data + offsets[i] * bytes,
                 bytes);
  }
  std::vector<std::byte> raw(gathered.size());
  stream_.copy(raw.data(), gathered.data(), raw.size());
  stream_.synchronize();
  std::vector<float> values(offsets.size());
  to_floats(tensor.type, raw.data(), 1, values.data(), std::ssize(values));
  return values;
}

}  // namespace cortado::verify
