// Holds engines to their operation's reference. The tests and cortado-opbench share it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "cortado/plan.hpp"
#include "plan/reference.hpp"

namespace cortado::verify {

// Gives the element at one logical index its value, which is then rounded to the tensor's type.
using Filler = std::function<double(int64_t index, std::mt19937_64& random)>;

Filler uniform(double low, double high);
// Whole numbers from low to high inclusive; all but a share `density` of them are 0.
Filler integers(int low, int high, double density = 1);
// These values, in logical order, repeated as needed.
Filler listed(std::vector<double> values);

struct Case {
  Problem problem;
  // By operand name; "*" stands for the other floating operands. Without one, those are uniform in
  // [-1, 1), and integer operands are uniform in 0..255.
  std::map<std::string, Filler> fillers;
  // A floating output may differ from the reference by one rounding to its own type, plus this
  // share of its largest finite reference value. 0 demands the rounded reference exactly, as is
  // always demanded of integer outputs.
  double tolerance = 1e-5;
  uint64_t seed = 1;
};

// The operands of one problem in a device's memory, each between guard bytes, at an address no
// better aligned than its tensor promises. Gaps between elements hold NaN.
class Trial {
 public:
  // Fills the inputs and runs the reference.
  Trial(const Case& test_case, const Device& device);

  // Poisons the outputs and the workspace, runs the plan and returns the first fault, or "": a
  // wrong value, or a change to an input, a gap or a guard.
  std::string run(const Plan& plan);

  // By operand name, in logical order: the reference's values, and the last run's.
  const std::vector<double>& expected(const std::string& operand);
  std::vector<double> result(const std::string& operand) const;

 private:
  struct Memory {
    std::vector<std::byte> before;  // the whole allocation as it is put on the device
    std::vector<std::byte> after;
    size_t start = 0;  // where the buffer begins in it
    Buffer device;
  };

  const Operand& operand(const std::string& name) const;
  std::string compare(const Operand& output);

  Case case_;
  Stream stream_;
  std::vector<Operand> operands_;
  std::map<uint64_t, Memory> memory_;  // by buffer
  Values reference_;
};

// Runs every choice that the device's engines offer, those taken only by name included, and returns
// a line for each fault. It is a fault too if none of them does without workspace, unless
// `must_run` is false. `ran` counts the runs by engine.
std::vector<std::string> check_all_engines(const Case& test_case, const Device& device,
                                           std::map<std::string, int>* ran = nullptr,
                                           bool must_run = true);

}  // namespace cortado::verify
