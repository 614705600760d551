// What a layer's export works with: its bottoms, sizes and parameters, and a graph to add nodes to.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <variant>

#include "framework/layer.hpp"
#include "framework/onnx/schema.pb.h"

namespace cortado::framework::onnx {

using Names = std::vector<std::string>;
using Attributes = std::map<std::string, std::variant<int64_t, float, std::string, Dims>>;

// Each function adds to the graph, and returns the name of what it made.
class GraphWriter {
 public:
  std::string node(const std::string& type, const Names& inputs, const Attributes& attributes = {});
  // Another output of the last node.
  std::string next_output();
  std::string to_float(const std::string& x);
  std::string to_integers(const std::string& x);
  // Named after the layer and its `role`, as PyTorch would: "conv1.weight".
  std::string weights(const std::string& role, const Array& values);
  // Values that do not learn.
  std::string constant(const Array& values);
  std::string number(float value) { return constant({{}, {value}}); }
  std::string integers(const Dims& values);

  std::string reshape(const std::string& x, const Dims& dims);
  std::string transpose(const std::string& x, const Dims& order);
  std::string slice(const std::string& x, int64_t axis, int64_t first, int64_t end,
                    int64_t step = 1);
  std::string mean(const std::string& x, const Dims& axes, bool keep = true);
  // In the syntax of the Formula layer.
  std::string formula(const std::string& text, const Names& operands);
  // Makes a name of the graph's own from this wish.
  std::string unique(const std::string& wish);

  onnx_schema::GraphProto graph;
  std::string layer;  // that nodes are named after

 private:
  std::string constant_node(onnx_schema::TensorProto tensor);

  std::set<std::string> names_;
};

struct BlobSizes {
  Dims sizes;
  Dims other;  // with another batch, if the batch is free

  int rank() const { return static_cast<int>(sizes.size()); }
  int axis(int64_t given) const { return static_cast<int>(given < 0 ? given + rank() : given); }
};

// Thrown if a layer's nodes would hold for one batch size alone.
struct NeedsFixedBatch {};

struct ExportedLayer {
  const proto::LayerParameter& config;
  Names bottoms;
  std::vector<BlobSizes> in, out;
  std::vector<Array> parameters;
  bool sole_reader = false;  // of bottom 0

  const std::string& x() const { return bottoms[0]; }
  // The size of bottom 0 along an axis, which must not depend on the batch.
  int64_t fixed_size(int axis) const;
  // `value` with the sizes of top 0.
  std::string shaped(GraphWriter& g, const std::string& value) const;
};

// Gives the names of the tops. Throws if this layer's settings have no counterpart.
using Export = std::function<Names(GraphWriter&, const ExportedLayer&)>;
// By type of layer.
const std::map<std::string, Export>& window_exports();
const std::map<std::string, Export>& arithmetic_exports();
const std::map<std::string, Export>& shape_exports();

// first, first + 1, ..., end - 1
Dims axes_from(int first, int end);

}  // namespace cortado::framework::onnx
