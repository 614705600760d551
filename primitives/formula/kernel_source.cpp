#include "formula/kernel_source.hpp"

#include <algorithm>
#include <bit>

#include "cortado/require.hpp"
#include "formula/kernel_text.hpp"
#include "formula/loop_nest.hpp"
#include "runtime/numeric.hpp"

namespace cortado::pointwise {
namespace {

// {0}, {1} and {2} are the arguments.
const char* spelling(Function function) {
  switch (function) {
    case Function::negate: return "-{0}";
    case Function::abs: return "fabsf({0})";
    case Function::exp: return "expf({0})";
    case Function::expm1: return "expm1f({0})";
    case Function::log: return "logf({0})";
    case Function::log1p: return "log1pf({0})";
    case Function::sqrt: return "sqrtf({0})";
    case Function::rsqrt: return "rsqrtf({0})";
    case Function::tanh: return "tanhf({0})";
    case Function::sigmoid: return "1 / (1 + expf(-{0}))";
    case Function::erf: return "erff({0})";
    case Function::cos: return "cosf({0})";
    case Function::floor: return "floorf({0})";
    case Function::add: return "{0} + {1}";
    case Function::subtract: return "{0} - {1}";
    case Function::multiply: return "{0} * {1}";
    case Function::divide: return "{0} / {1}";
    case Function::min: return "least({0}, {1})";
    case Function::max: return "greatest({0}, {1})";
    case Function::pow: return "powf({0}, {1})";
    case Function::less: return "{0} < {1}";
    case Function::less_equal: return "{0} <= {1}";
    case Function::equal: return "{0} == {1}";
    default: return "{0} != 0 ? {1} : {2}";
  }
}

// Writes the functions that kernel_text.hpp's kernels call, and collects their parameters.
class Writer {
 public:
  explicit Writer(const LoopNest& nest) : nest_(nest), width_(choose_width()) {
    for (size_t c = 0; c < nest.cursors.size(); ++c) {
      const Tensor& tensor = nest.cursors[c].tensor;
      addresses_.push_back(tensor ? address(tensor) : "");
    }
    write_advance("kept", 0, nest.kept);
    write_advance("reduced", nest.kept, nest.loops());
    write_inputs();
    write_evaluate();
  }

  int width() const { return width_; }
  // Steps of a group of loops, counting a vector as one.
  int64_t steps(int first, int end) const {
    int64_t count = 1;
    for (int loop = first; loop < end; ++loop) count *= loop_steps(loop);
    return count;
  }

  template <class... Args>
  void line(fmt::format_string<Args...> text, Args&&... args) {
    body_ += fmt::vformat(text, fmt::make_format_args(args...)) + "\n";
  }
  // An expression that reads this value from the parameters.
  std::string number(int64_t value, const char* type = "Index") {
    source_.numbers.push_back(value);
    return fmt::format("{}(p.numbers[{}])", type, source_.numbers.size() - 1);
  }
  std::string real(float value) {
    return fmt::format("__uint_as_float({})", number(std::bit_cast<uint32_t>(value), "unsigned"));
  }
  void count(const char* name, int64_t value) {
    line("DEVICE Index count_{}(const Parameters& p) {{ return {}; }}", name, number(value));
  }

  void write_store_outputs() {
    line(
        "DEVICE void store_outputs(const Parameters& p, const Index (&at)[kCursors], "
        "const float (&y)[kOutputs][kWidth]) {{");
    for (size_t c = 0; c < nest_.results.size(); ++c) {
      line("  store<{}>(y[{}], {}, at[{}]{});", type_of(c), c, addresses_[c], c, step_argument(c));
    }
    line("}}");
  }

  void write_store_totals(const Reduce& p) {
    const std::string step = number(step_of(0));
    line(
        "template <int N> DEVICE void store_totals(const Parameters& p, Index at, float (&y)[N]) "
        "{{");
    line("  for (int e = 0; e < N; ++e) y[e] *= {};", real(p.alpha));
    if (p.beta != 0) {
      line("  Pack<{}, N> old;\n  load(old, {}, at, {});", type_of(0), addresses_[0], step);
      line("  for (int e = 0; e < N; ++e) y[e] += {} * widen(old.elements[e]);", real(p.beta));
    }
    line("  store<{}>(y, {}, at, {});\n}}", type_of(0), addresses_[0], step);
  }

  KernelSource finish(const char* name, const char* kernel, int threads, int depth) {
    bool narrow = product(nest_.sizes) <= INT32_MAX && nest_.kept_count() <= INT32_MAX;
    double bytes = 1;
    double cost = 1;
    for (size_t c = 0; c < nest_.cursors.size(); ++c) {
      const Tensor& tensor = nest_.cursors[c].tensor;
      if (!tensor) continue;
      narrow = narrow && tensor.extent() <= INT32_MAX;
      const auto size = static_cast<double>(tensor.count() * size_of(tensor.type));
      const bool wide = step_of(c) == 0 || (width_ >= 4 && is_vector(c, width_));
      bytes += size;
      cost += size * (wide ? 1 : step_of(c) == 1 ? 1.5 : 4);
    }
    source_.efficiency = bytes / cost;
    source_.name = name;
    source_.threads = threads;
    source_.text = fmt::format(
        "typedef {} Index;\n"
        "const int kThreads = {}, kDepth = {}, kWidth = {}, kCursors = {}, kOutputs = {};\n"
        "struct Parameters {{\n  char* addresses[{}];\n  float* workspace;\n  unsigned* counters;\n"
        "  long long numbers[{}];\n}};\n{}\n{}{}",
        narrow ? "unsigned" : "unsigned long long", threads, depth, width_, nest_.cursors.size(),
        nest_.results.size(), source_.tensors.size(), source_.numbers.size(), kPrelude, body_,
        kernel);
    return source_;
  }

 private:
  int64_t step_of(size_t c) const { return nest_.cursors[c].strides[nest_.vector_loop]; }
  std::string type_of(size_t c) const { return to_string(nest_.cursors[c].tensor.type); }
  int64_t loop_steps(int loop) const {
    return nest_.sizes[loop] / (loop == nest_.vector_loop ? width_ : 1);
  }

  // Whether every vector of this cursor is consecutive and aligned.
  bool is_vector(size_t c, int width) const {
    const Cursor& cursor = nest_.cursors[c];
    if (!cursor.tensor || step_of(c) != 1) return false;
    const auto size = static_cast<int64_t>(size_of(cursor.tensor.type));
    const int64_t bytes = std::min<int64_t>(16, width * size);
    for (int loop = 0; loop < nest_.loops(); ++loop) {
      if (loop != nest_.vector_loop && cursor.strides[loop] * size % bytes != 0) return false;
    }
    return cursor.tensor.alignment() >= bytes;
  }

  // Elements in a vector: 16 bytes of the narrowest floating type that can be moved as one.
  int choose_width() const {
    for (int width = 8; width > 1; width /= 2) {
      if (nest_.sizes[nest_.vector_loop] % width != 0) continue;
      for (size_t c = 0; c < nest_.cursors.size(); ++c) {
        if (is_vector(c, width) && width * size_of(nest_.cursors[c].tensor.type) <= 16)
          return width;
      }
    }
    return 1;
  }

  std::string address(const Tensor& tensor) {
    source_.tensors.push_back(tensor);
    return fmt::format("p.addresses[{}]", source_.tensors.size() - 1);
  }
  // Strides of 0 and 1 are in the text, where they save instructions.
  std::string stride(int64_t value) { return value <= 1 ? std::to_string(value) : number(value); }
  std::string step_argument(size_t c) {
    return is_vector(c, width_) ? "" : ", " + stride(step_of(c));
  }

  void write_advance(const char* group, int first, int end) {
    count(group, steps(first, end));
    line(
        "DEVICE void advance_{}(const Parameters& p, Index i, Index (&at)[kCursors]) {{\n  Index "
        "j;",
        group);
    while (first < end && nest_.sizes[first] == 1) ++first;
    for (int loop = end - 1; loop >= first; --loop) {
      if (loop == first) {
        line("  j = i;");
      } else {  // as kernel.cuh's Divisor
        const auto size = static_cast<uint64_t>(std::max<int64_t>(loop_steps(loop), 1));
        const int shift = std::bit_width(size - 1);
        const uint64_t multiplier = (((uint64_t{1} << shift) - size) << 32) / size + 1;
        const std::string arguments[] = {number(size), number(multiplier, "unsigned"),
                                         number(shift, "unsigned")};
        line("  j = split(i, {}, {}, {});", arguments[0], arguments[1], arguments[2]);
      }
      if (loop == nest_.vector_loop) line("  j *= kWidth;");
      for (size_t c = 0; c < nest_.cursors.size(); ++c) {
        const int64_t step = nest_.cursors[c].strides[loop];
        if (step != 0) line("  at[{}] += j * {};", c, stride(step));
      }
    }
    line("}}");
  }

  void write_inputs() {
    std::string members, loads, origins, draws;
    for (size_t i = 0; i < nest_.code.size(); ++i) {
      const Instruction& instruction = nest_.code[i];
      const int c = instruction.cursor;
      if (instruction.function == Function::tensor) {
        members += fmt::format("  Pack<{}, kWidth> x{};\n", type_of(c), i);
        loads +=
            fmt::format("  load(in.x{}, {}, at[{}]{});\n", i, addresses_[c], c, step_argument(c));
      } else if (instruction.function == Function::uniform) {
        const std::string arguments[] = {
            address(instruction.key), number(instruction.key.strides[0], "u64"),
            number(instruction.salt, "u64"), number(nest_.sample_size, "u64")};
        origins += fmt::format("  u64 x{};\n", i);
        draws += fmt::format("random_origin({}, {}, {}, {}), ", arguments[0], arguments[1],
                             arguments[2], arguments[3]);
      }
    }
    line("struct Inputs {{\n{}}};\nstruct Origins {{\n{}}};", members, origins);
    line(
        "DEVICE void load_inputs(const Parameters& p, const Index (&at)[kCursors], Inputs& in) "
        "{{\n{}}}",
        loads);
    line("DEVICE Origins find_origins(const Parameters& p) {{ return {{{}}}; }}", draws);
  }

  std::string value_of(size_t i) {
    const Instruction& instruction = nest_.code[i];
    const int c = instruction.cursor;
    switch (instruction.function) {
      case Function::constant:
        return std::bit_cast<uint32_t>(instruction.constant) == 0 ? "0"
                                                                  : real(instruction.constant);
      case Function::tensor: return fmt::format("widen(in.x{}.elements[e])", i);
      case Function::index: return fmt::format("at[{}] + e * {}", c, stride(step_of(c)));
      case Function::uniform:
        return fmt::format("random_at(origins.x{}, at[{}] + e * {})", i, c, stride(step_of(c)));
      default: break;
    }
    const std::vector<int>& arguments = instruction.arguments;
    const Instruction& last = nest_.code[arguments.back()];
    const bool squares = instruction.function == Function::pow &&
                         last.function == Function::constant && last.constant == 2;
    const auto name = [&](size_t place) { return fmt::format("v{}", arguments[place]); };
    return fmt::format(fmt::runtime(squares ? "{0} * {0}" : spelling(instruction.function)),
                       name(0), name(arguments.size() / 2), name(arguments.size() - 1));
  }

  void write_evaluate() {
    line(
        "DEVICE void evaluate(const Parameters& p, const Origins& origins, const Index "
        "(&at)[kCursors], "
        "const Inputs& in, float (&y)[kOutputs][kWidth]) {{");
    line("#pragma unroll\n  for (int e = 0; e < kWidth; ++e) {{");
    for (size_t i = 0; i < nest_.code.size(); ++i)
      line("    const float v{} = {};", i, value_of(i));
    for (size_t i = 0; i < nest_.results.size(); ++i)
      line("    y[{}][e] = v{};", i, nest_.results[i]);
    line("  }}\n}}");
  }

  const LoopNest& nest_;
  int width_;
  std::vector<std::string> addresses_;  // by cursor
  std::string body_;
  KernelSource source_;
};

}  // namespace

KernelSource generate(const Pointwise& problem) {
  constexpr int kThreads = 256;
  const LoopNest nest(problem);
  Writer writer(nest);
  writer.write_store_outputs();
  // Enough loads in flight to fill the bus; a long formula or many operands bring their own.
  const int depth = nest.cursors.size() > 4 || nest.code.size() > 32 ? 1
                    : writer.width() >= 4                            ? 2
                                                                     : 4;
  KernelSource source = writer.finish("pointwise", kPointwiseKernel, kThreads, depth);
  source.blocks = ceil_div(writer.steps(0, nest.kept), kThreads * depth);
  return source;
}

KernelSource generate(const Reduce& problem, const Device& device, bool may_split) {
  constexpr int64_t kThreads = 512;
  const LoopNest nest(problem);
  Writer writer(nest);
  const int depth = nest.cursors.size() > 4 || nest.code.size() > 32 ? 1 : 4;
  const bool along_outputs = nest.vector_loop < nest.kept;
  const int64_t outputs = writer.steps(0, nest.kept);
  const int64_t terms = writer.steps(nest.kept, nest.loops());

  // Each thread should have a batch of terms, and a warp should read runs of memory.
  const int64_t enough_blocks = 2 * device.processors;
  int64_t team = std::bit_ceil<uint64_t>(std::clamp<int64_t>(terms / 4, 1, kThreads));
  int64_t lanes = kThreads / team;
  if (along_outputs) {
    lanes = std::max({lanes, int64_t{writer.width() >= 4 ? 8 : 32},
                      std::min(outputs / enough_blocks, kThreads)});
    lanes = ceil_div(outputs, ceil_div(outputs, lanes));
    team = std::min(kThreads / lanes, std::max<int64_t>(terms, 1));
  }
  const int64_t groups = ceil_div(outputs, lanes);
  const int64_t splits =
      may_split ? std::max<int64_t>(std::min(terms / (8 * team), enough_blocks / groups), 1) : 1;

  writer.line("const bool kAlongOutputs = {}, kSums = {};", along_outputs,
              problem.reduction == Reduction::sum);
  writer.count("lanes", lanes);
  writer.count("team", team);
  writer.count("splits", splits);
  writer.write_store_totals(problem);
  KernelSource source = writer.finish("reduce", kReduceKernel, kThreads, depth);
  source.blocks = groups * splits;
  source.splits = splits;
  source.workspace_bytes = splits > 1 ? problem.y.count() * splits * sizeof(float) : 0;
  source.efficiency *= std::min(2.0 * source.blocks / device.processors, 1.0);
  return source;
}

}  // namespace cortado::pointwise
