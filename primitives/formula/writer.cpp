#include "formula/writer.hpp"

#include <algorithm>
#include <bit>
#include <map>

namespace cortado::pointwise {

Writer::Writer(const Region& problem, const LoopNest& nest)
    : problem_(problem), nest_(nest), width_(choose_width()) {
  for (const Cursor& cursor : nest.cursors)
    addresses_.push_back(cursor.tensor ? address(cursor.tensor) : "");
  write_advance("kept", 0, nest.kept);
  write_advance("reduced", nest.kept, nest.loops());
  write_inputs();
  write_evaluate();
  write_stores();
}

int64_t Writer::loop_steps(int loop) const {
  return nest_.sizes[loop] / (loop == nest_.vector_loop ? width_ : 1);
}

int64_t Writer::steps(int first, int end) const {
  int64_t count = 1;
  for (int loop = first; loop < end; ++loop) count *= loop_steps(loop);
  return count;
}

std::string Writer::number(int64_t value, const char* type) {
  source_.numbers.push_back(value);
  return fmt::format("{}(p.numbers[{}])", type, source_.numbers.size() - 1);
}

std::string Writer::real(float value) {
  return fmt::format("__uint_as_float({})", number(std::bit_cast<uint32_t>(value), "unsigned"));
}

std::string Writer::address(const Tensor& tensor) {
  source_.tensors.push_back(tensor);
  return fmt::format("p.addresses[{}]", source_.tensors.size() - 1);
}

// Strides of 0 and 1 are in the text, where they save instructions.
std::string Writer::stride(int64_t value) {
  return value <= 1 ? std::to_string(value) : number(value);
}

std::string Writer::step_argument(size_t c) {
  return is_vector(c, width_) ? "" : ", " + stride(step_of(c));
}

// Whether every vector of this cursor is consecutive and aligned.
bool Writer::is_vector(size_t c, int width) const {
  const Cursor& cursor = nest_.cursors[c];
  if (!cursor.tensor || step_of(c) != 1) return false;
  const auto size = static_cast<int64_t>(size_of(cursor.tensor.type));
  const int64_t bytes = std::min<int64_t>(16, width * size);
  for (int loop = 0; loop < nest_.loops(); ++loop) {
    if (loop != nest_.vector_loop && cursor.strides[loop] * size % bytes != 0) return false;
  }
  return cursor.tensor.alignment() >= bytes;
}

bool Writer::is_fixed(size_t c) const {
  const Dims& strides = nest_.cursors[c].strides;
  return nest_.reduced_count() > 1 &&
         std::all_of(strides.begin() + nest_.kept, strides.end(), std::logical_not());
}

// 16 bytes of the narrowest floating type that can be moved as one, or half that where a thread
// has many values to hold for each element.
int Writer::choose_width() const {
  int fixed = 0;
  for (size_t c = nest_.results.size(); c < nest_.cursors.size(); ++c) fixed += is_fixed(c) ? 1 : 0;
  for (int width = fixed > 8 ? 4 : 8; width > 1; width /= 2) {
    if (nest_.sizes[nest_.vector_loop] % width != 0) continue;
    for (size_t c = 0; c < nest_.cursors.size(); ++c) {
      if (is_vector(c, width) && width * size_of(nest_.cursors[c].tensor.type) <= 16) return width;
    }
  }
  return 1;
}

void Writer::write_advance(const char* group, int first, int end) {
  count(group, steps(first, end));
  line("DEVICE void advance_{}(const Parameters& p, Index i, Cursors& at) {{\n  Index j;", group);
  while (first < end && nest_.sizes[first] == 1) ++first;
  for (int loop = end - 1; loop >= first; --loop) {
    if (loop == first) {
      line("  j = i;");
    } else {  // as kernel.cuh's Divisor
      const auto size = static_cast<uint64_t>(std::max<int64_t>(loop_steps(loop), 1));
      const int shift = std::bit_width(size - 1);
      const uint64_t multiplier = (((uint64_t{1} << shift) - size) << 32) / size + 1;
      const std::string arguments[] = {number(static_cast<int64_t>(size)),
                                       number(static_cast<int64_t>(multiplier), "unsigned"),
                                       number(shift, "unsigned")};
      line("  j = split(i, {}, {}, {});", arguments[0], arguments[1], arguments[2]);
    }
    if (loop == nest_.vector_loop) line("  j *= kWidth;");
    // Cursors that move alike read one parameter, so the compiler gives them one register.
    std::map<int64_t, std::string> spelt;
    for (size_t c = 0; c < nest_.cursors.size(); ++c) {
      const int64_t step = nest_.cursors[c].strides[loop];
      if (step == 0) continue;
      if (!spelt.contains(step)) spelt[step] = stride(step);
      line("  at[{}] += j * {};", c, spelt[step]);
    }
  }
  line("}}");
}

void Writer::write_inputs() {
  std::string members[2], loads[2], origins, draws;  // of moving operands, and of fixed ones
  for (size_t i = 0; i < nest_.code.size(); ++i) {
    const Instruction& instruction = nest_.code[i];
    const int c = instruction.cursor;
    if (instruction.function == Function::tensor) {
      const int kind = is_fixed(c) ? 1 : 0;
      members[kind] += fmt::format("  Pack<{}, kWidth> x{};\n", type_of(c), i);
      loads[kind] +=
          fmt::format("  load(in.x{}, {}, at[{}]{});\n", i, addresses_[c], c, step_argument(c));
      const auto bytes = static_cast<int>(width_ * size_of(nest_.cursors[c].tensor.type));
      if (kind == 0) input_registers_ += 1 + std::max(bytes / 4, 1);
    } else if (instruction.function == Function::uniform) {
      const std::string arguments[] = {
          address(instruction.key), number(instruction.key.strides[0], "uint64_t"),
          number(instruction.salt, "uint64_t"), number(nest_.sample_size, "uint64_t")};
      origins += fmt::format("  uint64_t x{};\n", i);
      draws += fmt::format("origin_at({}, {}, {}, {}), ", arguments[0], arguments[1], arguments[2],
                           arguments[3]);
    }
  }
  line("struct Inputs {{\n{}}};\nstruct Fixed {{\n{}}};", members[0], members[1]);
  line("DEVICE void load_inputs(const Parameters& p, const Cursors& at, Inputs& in) {{\n{}}}",
       loads[0]);
  line("DEVICE void load_fixed(const Parameters& p, const Cursors& at, Fixed& in) {{\n{}}}",
       loads[1]);
  line("struct Origins {{\n{}}};", origins);
  line("DEVICE Origins find_origins(const Parameters& p) {{ return {{{}}}; }}", draws);
}

Leaf Writer::leaf(size_t i) {
  const Instruction& instruction = nest_.code[i];
  const int c = instruction.cursor;
  switch (instruction.function) {
    case Function::constant:
      return {std::bit_cast<uint32_t>(instruction.constant) == 0 ? "0" : real(instruction.constant),
              true};
    case Function::tensor: return {fmt::format("in.x{}[e]", i), is_fixed(c)};
    case Function::index: return {fmt::format("at[{}] + e * {}", c, stride(step_of(c)))};
    default:
      return {fmt::format("random_at(origins.x{}, at[{}] + e * {})", i, c, stride(step_of(c)))};
  }
}

void Writer::write_evaluate() {
  const auto is_short = [](const Tensor& tensor) { return tensor && size_of(tensor.type) == 2; };
  const int64_t elements = product(nest_.sizes);
  const bool brief = std::ranges::all_of(problem_.outputs, is_short, &Assignment::y) &&
                     std::ranges::any_of(nest_.cursors, [&](const Cursor& cursor) {
                       return is_short(cursor.tensor) && cursor.tensor.count() == elements;
                     });
  code_ = write_code(nest_, brief, [&](size_t i) { return leaf(i); });
  line("struct Held {{{} }};", code_.members);
  line("DEVICE Held prepare(const Parameters& p, const Fixed& in, int e) {{\n{}}}", code_.prepare);
  line(
      "DEVICE void evaluate(const Parameters& p, const Origins& origins, const Cursors& at, "
      "const Held& held, const Inputs& in, int e, float* y) {{\n{}}}",
      code_.evaluate);
}

void Writer::write_stores() {
  line("DEVICE void store_outputs(const Parameters& p, const Cursors& at, float (*y)[kWidth]) {{");
  size_t c = 0;
  for (; c < problem_.outputs.size(); ++c)
    line("  store<{}>(y[{}], {}, at[{}]{});", type_of(c), c, addresses_[c], c, step_argument(c));
  line("}}\nDEVICE void store_totals(const Parameters& p, const Cursors& at, const float* all) {{");
  line("  constexpr int N = {};\n  float y[N];", nest_.vector_loop < nest_.kept ? width_ : 1);
  for (const Reduce& reduce : problem_.reductions) {
    const std::string step = stride(step_of(c));
    line("  for (int e = 0; e < N; ++e) y[e] = *all++ * {};", real(reduce.alpha));
    if (reduce.beta != 0) {
      line("  Pack<{}, N> old{};", type_of(c), c);
      line("  load(old{0}, {1}, at[{0}], {2});", c, addresses_[c], step);
      line("  for (int e = 0; e < N; ++e) y[e] += {} * old{}[e];", real(reduce.beta), c);
    }
    line("  store<{}>(y, {}, at[{}], {});", type_of(c), addresses_[c], c, step);
    ++c;
  }
  line("}}");
}

KernelSource Writer::finish(const char* kernel, int threads, int depth) {
  bool narrow = product(nest_.sizes) <= INT32_MAX && nest_.kept_count() <= INT32_MAX;
  double bytes = 1;
  double cost = 1;
  double instructions = code_.instructions + 8.0 / width_;
  for (size_t c = 0; c < nest_.cursors.size(); ++c) {
    const Tensor& tensor = nest_.cursors[c].tensor;
    if (!tensor) continue;
    narrow = narrow && tensor.extent() <= INT32_MAX;
    const auto size = static_cast<double>(tensor.count() * size_of(tensor.type));
    const bool wide = step_of(c) == 0 || (width_ >= 4 && is_vector(c, width_));
    bytes += size;
    cost += size * (wide ? 1 : step_of(c) == 1 ? 1.5 : 4);
    if (!is_fixed(c)) instructions += 1 + 3.0 / width_;  // to convert it, and to move it
  }
  source_.efficiency = bytes / cost;
  source_.instructions = instructions * static_cast<double>(product(nest_.sizes));
  source_.threads = threads;
  source_.name = fmt::format("cortado::pointwise::{}<cortado::pointwise::Formulas>", kernel);
  source_.text = fmt::format(
      "#include \"formula/kernels.cuh\"\n#define DEVICE static CORTADO_DEVICE\n"
      "namespace cortado::pointwise {{\nstruct Formulas {{\n"
      "static constexpr int kThreads = {}, kDepth = {}, kWidth = {};\n"
      "static constexpr int kCursors = {}, kOutputs = {}, kReductions = {};\n"
      "using Index = {};\nusing Cursors = Index[kCursors];\n"
      "struct Parameters {{\n  char* addresses[{}];\n  float* workspace;\n  unsigned* counters;\n"
      "  int64_t numbers[{}];\n}};\n{}}};\n}}\n",
      threads, depth, width_, nest_.cursors.size(), problem_.outputs.size(),
      problem_.reductions.size(), narrow ? "uint32_t" : "uint64_t", source_.tensors.size(),
      source_.numbers.size(), body_);
  return source_;
}

}  // namespace cortado::pointwise
