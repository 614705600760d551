// A graph of operators with ONNX's names and meanings, and nothing of its file format. Any front
// end that can list its operators so gets our layers from translate().
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cortado/tensor.hpp"

namespace cortado::framework::onnx {

// Values that are known before the net runs, in row-major order. Sizes may be 0.
struct Constant {
  Dims sizes;
  bool whole = false;  // integers or booleans
  std::vector<int64_t> integers;
  std::vector<float> floats;
  // The stored tensor that it is, or stems from. Only such constants learn in fine-tuning.
  std::string source;
  // In place of values: a view of the caller's memory, which may change from run to run. It can be
  // reshaped, permuted and made a parameter, but nothing is computed from it beforehand.
  Tensor lent;

  int64_t count() const { return whole ? std::ssize(integers) : std::ssize(floats); }
  double at(int64_t i) const { return whole ? static_cast<double>(integers[i]) : floats[i]; }
};
using SharedConstant = std::shared_ptr<const Constant>;

// Numbers and lists of them are constants too.
struct Attribute {
  SharedConstant values;
  std::string text;
};

struct Operator {
  std::string type;
  std::string name;
  std::vector<std::string> inputs;  // an empty name is an input that is left out
  std::vector<std::string> outputs;
  std::map<std::string, Attribute> attributes;
};

// A number, or else a name that stands for one.
struct Extent {
  int64_t size = 0;
  std::string symbol;
};

struct GraphInput {
  std::string name;
  std::vector<Extent> shape;
  bool whole = false;
};

struct OperatorGraph {
  std::string name;
  int64_t opset = 0;
  bool hosted = false;  // it may also use the operators whose names start with "cortado."
  std::vector<GraphInput> inputs;
  std::map<std::string, SharedConstant> stored;
  std::vector<Operator> operators;  // each after those that it reads
  std::vector<std::string> outputs;
  // Optional. They let the search for unsupported operators go on behind one.
  std::map<std::string, std::vector<Extent>> stated_shapes;
  std::map<std::string, std::string> metadata;
};

}  // namespace cortado::framework::onnx
