// What an operator's translation works with. A value is a constant or a blob. Operators on
// constants are computed at once, and those on blobs add layers, whose own functions give the
// sizes.
//
// A translation may look back at how its inputs were made, and add a layer that does several
// operators' work. Layers that nothing reads in the end are dropped.
#pragma once

#include <deque>

#include "framework/log.hpp"
#include "framework/onnx/import/operators.hpp"
#include "framework/spec/draft.hpp"

namespace cortado::framework::onnx {

struct Call;

// Where a blob's samples are: its axis `axis` is `ahead` x the batch x the rest.
struct BatchPlace {
  int axis = -1;
  int64_t ahead = 1;
};

struct Value {
  Dims sizes;
  SharedConstant constant;
  int layer = -1;      // the one whose top it is
  bool whole = false;  // integers or booleans, which blobs hold as floats
  BatchPlace batch;
  const Call* maker = nullptr;

  explicit operator bool() const { return constant || layer >= 0; }
  int rank() const { return static_cast<int>(sizes.size()); }
  // An axis that may count from the end.
  int axis(int64_t given) const;
  bool is(const Value& other) const { return layer >= 0 && layer == other.layer; }
  // Of a constant with one element.
  std::optional<double> number() const;
  // Null unless an operator of this type made it.
  const Call* made_by(const std::string& type) const;
};
using Values = std::vector<Value>;

struct BuiltLayer {
  proto::LayerParameter config;  // until the end, layers and blobs are named by their numbers
  Values bottoms;
  std::vector<SharedConstant> parameters;
  std::string name;  // the one that it would like
};

class Builder {
 public:
  // `batch` is the number of samples that the sizes are for.
  explicit Builder(int64_t batch) : batch_(batch) {}

  // `settings` are the fields of the type's own message, as text. Constants among the bottoms
  // become Parameter layers.
  Value layer(const std::string& type, Values bottoms, const std::string& settings = "",
              const Values& parameters = {});
  // A Formula layer.
  Value formula(const std::string& text, Values operands);
  // Like the layer of `x`, with further settings and one more parameter.
  Value extended(const Value& x, const std::string& settings, const Value& parameter);
  // Null unless a layer of this type makes `x`.
  const BuiltLayer* layer_of(const Value& x, const std::string& type) const;
  Value blob(const Value& x, bool may_learn = true);

  Value constant(Constant values);
  Value integers(const Dims& values);
  Value filled(const Dims& sizes, float value);
  // A constant whose element at each place is element `from(place)` of x, or `otherwise` for -1.
  Value gathered(const Value& x, const Dims& sizes, const std::function<int64_t(const Dims&)>& from,
                 double otherwise = 0);
  // Throws if a constant of these sizes, computed from one of `given` values, passes the limits.
  void reserve(const Dims& sizes, int64_t given = 0);

  // These take constants and blobs alike. `batch_axis` says where the samples go, if that is known.
  Value reshape(const Value& x, const Dims& sizes, std::optional<int> batch_axis = {});
  Value permute(const Value& x, const std::vector<int>& order);
  Value take(const Value& x, int axis, const Dims& indices);
  Value take(const Value& x, int axis, int64_t first, int64_t count, int64_t step = 1);
  Value expand(const Value& x, const Dims& sizes);
  // With leading axes of size 1.
  Value with_rank(const Value& x, int rank);
  // A constant that repeats along the axis, with one copy left; or else x.
  Value once_along(const Value& x, int axis);
  // The N x C x H x W blob that x is the N x H x W x C form of, if it is one. Blobs are stored
  // channels last anyway, so layers work on that, and the permutations cancel.
  std::optional<Value> image_behind(const Value& x) const;
  Value channels_last(const Value& image) { return permute(image, {0, 2, 3, 1}); }

  std::deque<BuiltLayer> layers;
  std::string name;  // of the operator that is being translated

 private:
  Value add(BuiltLayer layer);
  BatchPlace place_after_reshape(const Value& x, const Dims& sizes) const;

  Draft draft_;
  int64_t batch_;
  int64_t computed_ = 0;
};

// One operator, with its inputs' values.
struct Call {
  const Operator& op;
  Values inputs;
  int64_t opset = 0;

  bool has(size_t input) const { return input < inputs.size() && inputs[input]; }
  bool wants(size_t output) const {
    return output < op.outputs.size() && !op.outputs[output].empty();
  }
  // Each throws if the input is not as it says.
  const Value& operator[](size_t input) const;
  const Value& known(size_t input) const;  // a constant
  const Value& real(size_t input) const;   // of floats

  int64_t integer(const std::string& attribute, int64_t otherwise) const;
  float number(const std::string& attribute, float otherwise) const;
  std::string text(const std::string& attribute, const std::string& otherwise) const;
  // Later opsets made inputs of many attributes, so these two look in both places.
  std::optional<Dims> list(const std::string& attribute, size_t input = SIZE_MAX) const;
  std::optional<double> scalar(const std::string& attribute, size_t input) const;
};

using Translate = std::function<Values(Builder&, const Call&)>;

// Defining one of these at namespace scope adds an operator. `attributes` are those that it
// understands, separated by commas. A node with any other is refused.
struct OperatorType {
  OperatorType(const std::string& name, const std::string& attributes, Translate translate);
  // Null if there is none.
  static const OperatorType* find(const std::string& name);

  std::vector<std::string> attributes;
  Translate translate;
};

// Such as "[1, 2]".
std::string list_text(const Dims& values);
// A number as a formula spells it.
std::string number_text(double value);
// The product of sizes first..end-1.
int64_t product_of(const Dims& sizes, int first, int end);
Dims broadcast_sizes(const Values& values);
// The row-major position of a place. The last axes line up, and a size of 1 stretches.
int64_t position_in(const Dims& sizes, const Dims& place);
void for_each_place(const Dims& sizes, const std::function<void(const Dims&)>& visit);

}  // namespace cortado::framework::onnx
