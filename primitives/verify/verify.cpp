#include "verify/verify.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cortado/require.hpp"
#include "plan/choice.hpp"

namespace cortado::verify {
namespace {

constexpr size_t kGuardBytes = 1024;
constexpr std::byte kPoison{0xff};  // NaN in every floating type

size_t offset_bytes(const Tensor& tensor) { return tensor.offset * size_of(tensor.type); }

// The distance between neighbouring values of a type, at most, near this one.
double last_place(DataType type, double value) {
  if (type == DataType::f16) return std::max(std::abs(value) * 0x1p-10, 0x1p-24);
  return std::abs(value) * (type == DataType::bf16 ? 0x1p-7 : 0x1p-23) + 0x1p-126;
}

Filler filler_for(const Case& test_case, const Operand& operand) {
  const auto& fillers = test_case.fillers;
  if (fillers.contains(operand.name)) return fillers.at(operand.name);
  if (!is_floating(operand.tensor.type)) return integers(0, 255);
  return fillers.contains("*") ? fillers.at("*") : uniform(-1, 1);
}

std::string coordinates(int64_t index, const Dims& sizes) {
  std::string text;
  for (auto size = sizes.rbegin(); size != sizes.rend(); ++size) {
    text.insert(0, std::to_string(index % *size) + (text.empty() ? "" : ","));
    index /= *size;
  }
  return text;
}

}  // namespace

Filler uniform(double low, double high) {
  return [=](int64_t /*index*/, std::mt19937_64& random) {
    return low + (high - low) * static_cast<double>(random() >> 11) * 0x1p-53;
  };
}

Filler integers(int low, int high, double density) {
  return [=](int64_t /*index*/, std::mt19937_64& random) {
    const uint64_t bits = random();
    const bool kept = static_cast<double>(bits >> 40) * 0x1p-24 < density;
    return kept ? static_cast<double>(low + static_cast<int64_t>(bits % (int64_t{high} - low + 1)))
                : 0.0;
  };
}

Filler listed(std::vector<double> values) {
  return [values = std::move(values)](int64_t index, std::mt19937_64& /*random*/) {
    return values[index % std::ssize(values)];
  };
}

Trial::Trial(const Case& test_case, const Device& device)
    : case_(test_case), stream_(device), operands_(test_case.problem.operands()) {
  case_.problem.validate();
  for (const auto& entry : case_.fillers) {
    if (entry.first != "*") operand(entry.first);  // a misspelt name would silently test less
  }
  for (const auto& [name, tensor, access] : operands_) {
    Memory& memory = memory_[tensor.buffer];
    memory.start = kGuardBytes + std::min(tensor.buffer_alignment, 16);
    const size_t end = memory.start + offset_bytes(tensor) + tensor.bytes() + kGuardBytes;
    memory.before.resize(std::max(memory.before.size(), end), kPoison);
  }
  const auto host = [&](const Tensor& tensor) {
    Memory& memory = memory_.at(tensor.buffer);
    return memory.before.data() + memory.start + offset_bytes(tensor);
  };
  std::mt19937_64 random(case_.seed);
  for (const Operand& input : operands_) {
    if (input.access == Access::write) continue;
    const Filler fill = filler_for(case_, input);
    std::vector<double>& values = reference_[input.tensor];
    for (size_t i = 0; i < values.size(); ++i) values[i] = fill(static_cast<int64_t>(i), random);
    store_doubles(input.tensor, values.data(), host(input.tensor));
  }
  // Read back only now: the values are rounded, and inputs may overlap.
  for (const auto& [name, tensor, access] : operands_) {
    if (access != Access::write) load_doubles(tensor, host(tensor), reference_[tensor].data());
  }
  run_reference(case_.problem, reference_);
  for (auto& [buffer, memory] : memory_) memory.device = Buffer(device, memory.before.size());
}

std::string Trial::run(const Plan& plan) {
  Bindings bindings;
  for (const auto& [name, tensor, access] : operands_) {
    const Memory& memory = memory_.at(tensor.buffer);
    bindings.bind(tensor, static_cast<std::byte*>(memory.device.data()) + memory.start +
                              offset_bytes(tensor));
  }
  const Buffer workspace(stream_.device(), plan.workspace_bytes() + kGuardBytes);
  stream_.fill(workspace.data(), static_cast<int>(kPoison), workspace.size());
  for (auto& [buffer, memory] : memory_) {
    stream_.copy(memory.device.data(), memory.before.data(), memory.before.size());
  }
  plan.run(bindings, workspace.data(), stream_);
  for (auto& [buffer, memory] : memory_) {
    memory.after.resize(memory.before.size());
    stream_.copy(memory.after.data(), memory.device.data(), memory.after.size());
  }
  std::vector<std::byte> guard(kGuardBytes);
  stream_.copy(guard.data(), static_cast<std::byte*>(workspace.data()) + plan.workspace_bytes(),
               kGuardBytes);
  stream_.synchronize();

  for (const Operand& output : operands_) {
    if (output.access == Access::read) continue;
    if (std::string fault = compare(output); !fault.empty()) return fault;
  }
  if (std::ranges::count(guard, kPoison) != std::ssize(guard)) return "it wrote past its workspace";
  // With the outputs' own elements blanked on both sides, nothing may differ.
  for (const Operand& checked : operands_) {
    const Memory& memory = memory_.at(checked.tensor.buffer);
    if (memory.before == memory.after) continue;
    std::vector<std::byte> sides[] = {memory.before, memory.after};
    for (const auto& [name, tensor, access] : operands_) {
      if (access == Access::read || tensor.buffer != checked.tensor.buffer) continue;
      const std::vector<float> zeros(tensor.count());
      for (auto& side : sides) {
        store_values(tensor, zeros.data(), side.data() + memory.start + offset_bytes(tensor));
      }
    }
    if (sides[0] == sides[1]) continue;
    const auto place = std::ranges::mismatch(sides[0], sides[1]).in1 - sides[0].begin();
    return fmt::format("it changed byte {} of the buffer of {}, which belongs to no output",
                       place - static_cast<int64_t>(memory.start), checked.name);
  }
  return "";
}

std::string Trial::compare(const Operand& output) {
  const DataType type = output.tensor.type;
  const std::vector<double> got = result(output.name);
  const std::vector<double>& want = reference_[output.tensor];
  double largest = 0;
  for (const double value : want)
    largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  const bool exact = case_.tolerance == 0 || !is_floating(type);

  int64_t wrong = 0;
  std::string examples;
  for (size_t i = 0; i < got.size(); ++i) {
    if (!exact &&
        std::abs(got[i] - want[i]) <= last_place(type, want[i]) + case_.tolerance * largest &&
        std::isfinite(want[i])) {
      continue;
    }
    if (got[i] == round_to(type, want[i]) || (std::isnan(got[i]) && std::isnan(want[i]))) continue;
    if (++wrong > 3) continue;
    examples +=
        fmt::format("; [{}] is {:.8g}, not {:.8g}",
                    coordinates(static_cast<int64_t>(i), output.tensor.sizes), got[i], want[i]);
  }
  if (wrong == 0) return "";
  return fmt::format("{} of {} values of {} are wrong{}", wrong, got.size(), output.name, examples);
}

const Operand& Trial::operand(const std::string& name) const {
  const auto found = std::ranges::find(operands_, name, &Operand::name);
  if (found == operands_.end()) fail("{} has no operand {}", case_.problem.to_string(), name);
  return *found;
}

const std::vector<double>& Trial::expected(const std::string& operand_name) {
  return reference_[operand(operand_name).tensor];
}

std::vector<double> Trial::result(const std::string& operand_name) const {
  const Tensor& tensor = operand(operand_name).tensor;
  const Memory& memory = memory_.at(tensor.buffer);
  require(!memory.after.empty(), "no plan has run yet");
  std::vector<double> values(tensor.count());
  load_doubles(tensor, memory.after.data() + memory.start + offset_bytes(tensor), values.data());
  return values;
}

std::vector<std::string> check_all_engines(const Case& test_case, const Device& device,
                                           std::map<std::string, int>* ran, bool must_run) {
  const Problem& problem = test_case.problem;
  Trial trial(test_case, device);
  std::vector<std::string> faults;
  bool runs_without_workspace = false;
  for (const Choice& choice : list_choices(problem, device)) {
    const bool offered = choice.declined.empty() || choice.declined == kOnlyByName;
    if (!offered || choice.engine == "reference") continue;
    const std::string where = problem.to_string() + " # " + choice.name() + ": ";
    try {
      const std::string fault = trial.run(Plan(problem, device, {.engine = choice.name()}));
      if (!fault.empty()) faults.push_back(where + fault);
    } catch (const Error& error) {
      // A fault on the GPU spoils every later launch, so only the first is worth reading.
      throw Error(where + error.what(), error.kind());
    }
    runs_without_workspace |= choice.declined.empty() && choice.workspace_bytes == 0;
    if (ran != nullptr) ++(*ran)[choice.engine];
  }
  if (must_run && !runs_without_workspace) {
    faults.push_back(problem.to_string() + ": no engine runs it without workspace");
  }
  return faults;
}

}  // namespace cortado::verify
