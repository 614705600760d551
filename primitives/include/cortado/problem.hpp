// A problem says what to compute: tensor descriptions and settings, with no addresses and no
// algorithm. Each operation has its own plain struct (ConvForward, PoolForward, ...); Problem
// holds any one of them.
#pragma once

#include <any>
#include <string>
#include <utility>
#include <vector>

#include "cortado/tensor.hpp"

namespace cortado {

// An operation's fields, checks and engines. Callers only pass it along.
struct Operation;

enum class Access { read, write, update };

struct Operand {
  std::string name;
  Tensor tensor;
  Access access = Access::read;
};

// How FP32 operands are multiplied. Sums are FP32 either way, and 16-bit operands ignore it.
enum class Math {
  exact,
  tf32,  // tensor cores may round the operands to 10 bits of mantissa
};

class Problem {
 public:
  template <class P>
    requires requires { P::operation(); }
  Problem(P problem)  // NOLINT(google-explicit-constructor): any problem struct is a Problem
      : operation_(&P::operation()), value_(std::move(problem)) {}

  // Reads a line that to_string() wrote. Every operand gets a buffer of its own.
  static Problem parse(const std::string& line);
  // One line, such as "conv_fprop x=bf16[8x64x56x56]:nhwc w=... stride=2,2".
  std::string to_string() const;

  std::string name() const;
  // The operands that are present.
  std::vector<Operand> operands() const;
  // Throws Error with the reason if the problem makes no sense.
  void validate() const;

  // The least work that any engine does: arithmetic, and bytes read plus bytes written.
  double flops() const;
  double bytes() const;

  // The struct inside, or null if it is of another operation.
  template <class P>
  const P* as() const {
    return std::any_cast<P>(&value_);
  }
  template <class P>
  P* as() {
    return std::any_cast<P>(&value_);
  }

  const Operation& operation() const { return *operation_; }

 private:
  const Operation* operation_;
  std::any value_;
};

}  // namespace cortado
