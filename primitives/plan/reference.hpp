// What a reference computes on: doubles in logical (packed NCHW) order. Types, strides and
// rounding are gone, so a reference is the bare formula and shares nothing with the engines.
#pragma once

#include <list>
#include <utility>
#include <vector>

#include "cortado/problem.hpp"

namespace cortado {

class Values {
 public:
  // The values of one view, made as zeros on first use. Empty for an absent tensor.
  std::vector<double>& operator[](const Tensor& tensor);

 private:
  std::list<std::pair<Tensor, std::vector<double>>> entries_;  // references to them stay valid
};

// Runs the problem's reference: reads the inputs' values and sets the outputs'.
void run_reference(const Problem& problem, Values& values);

// As store_values and load_values, for doubles. These hold any i32 exactly.
void store_doubles(const Tensor& tensor, const double* values, void* data);
void load_doubles(const Tensor& tensor, const void* data, double* values);
// The nearest value that the type can hold.
double round_to(DataType type, double value);

}  // namespace cortado
