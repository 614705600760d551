// Writes the struct that kernels.cuh's kernels take as F, and collects their parameters.
#pragma once

#include <string>
#include <vector>

#include "cortado/require.hpp"
#include "formula/device_code.hpp"
#include "formula/kernel_source.hpp"

namespace cortado::pointwise {

class Writer {
 public:
  Writer(const Region& problem, const LoopNest& nest);

  // The elements in a vector.
  int width() const { return width_; }
  // Steps of a group of loops, counting a vector as one.
  int64_t steps(int first, int end) const;
  int held_registers() const { return code_.held * width_; }
  // That hold one vector of each moving operand, with its place.
  int input_registers() const { return input_registers_; }

  void constant(const char* name, int64_t value) {
    line("static constexpr int {} = {};", name, value);
  }
  void count(const char* name, int64_t value) {
    line("DEVICE Index count_{}(const Parameters& p) {{ return {}; }}", name, number(value));
  }
  KernelSource finish(const char* kernel, int threads, int depth);

 private:
  template <class... Args>
  void line(fmt::format_string<Args...> text, Args&&... args) {
    body_ += fmt::vformat(text, fmt::make_format_args(args...)) + "\n";
  }
  // Expressions that read a value from the parameters.
  std::string number(int64_t value, const char* type = "Index");
  std::string real(float value);
  std::string address(const Tensor& tensor);
  std::string stride(int64_t value);
  std::string step_argument(size_t c);

  int64_t step_of(size_t c) const { return nest_.cursors[c].strides[nest_.vector_loop]; }
  std::string type_of(size_t c) const { return to_string(nest_.cursors[c].tensor.type); }
  int64_t loop_steps(int loop) const;
  bool is_vector(size_t c, int width) const;
  bool is_fixed(size_t c) const;
  int choose_width() const;
  Leaf leaf(size_t i);

  void write_advance(const char* group, int first, int end);
  void write_inputs();
  void write_evaluate();
  void write_stores();

  const Region& problem_;
  const LoopNest& nest_;
  int width_;
  int input_registers_ = 0;
  std::vector<std::string> addresses_;  // by cursor
  DeviceCode code_;
  std::string body_;
  KernelSource source_;
};

}  // namespace cortado::pointwise
