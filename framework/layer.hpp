// How a layer is written. A layer is a function that checks its settings, records its forward calls
// in a graph, and leaves a function that records its backward calls:
//
//   void tanh_layer(Forward& f) {
//     const Tensor y = f.compute(f.bottom(0), formula::tanh(f.bottom(0)));
//     f.set_top(0, y);
//     f.on_backward([=](Backward& b) { b.set_bottom(0, b.top(0) * (1 - y * y)); });
//   }
//   const LayerType kTanH("TanH", tanh_layer);
//
// It runs once for each graph that the net records, not once a batch. It owns no memory and picks
// no engine, and it writes each tensor once. Errors that it throws get its name and line.
#pragma once

#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "cortado/graph.hpp"
#include "cortado/pointwise.hpp"
#include "framework/log.hpp"
#include "framework/parameters.hpp"
#include "framework/proto/layer.pb.h"

namespace cortado::framework {

class Recorder;

// What both directions can do.
class LayerCalls {
 public:
  LayerCalls(Recorder& recorder, int index) : recorder_(recorder), index_(index) {}

  const proto::LayerParameter& config() const;
  int bottoms() const { return config().bottom_size(); }
  // The type that convolutions and matrix products work in. Other layers keep their input's type,
  // which leaves labels and indices in f32.
  DataType type() const;
  Math math() const;

  void add(Problem problem);
  // A new tensor with the sizes, layout and (unless one is given) type of `like`.
  Tensor compute(const Tensor& like, const Expression& formula, DataType type = DataType::none);
  // A new f32 tensor: alpha times the formula's sum over the axes where `sizes` has 1.
  Tensor sum(const Dims& sizes, const Expression& formula, float alpha = 1);
  // These two return a view where they can, and else a copy.
  Tensor reshape(const Tensor& x, const Dims& sizes);
  Tensor channels_last(const Tensor& x, DataType type);
  // Uniform in [0, 1), new at each pass, and the same in both directions for the same `draw`.
  Expression random(int draw = 0) const;

 protected:
  Recorder& recorder_;
  int index_;
};

class Backward;

class Forward : public LayerCalls {
 public:
  using LayerCalls::LayerCalls;

  int tops() const;
  bool training() const;
  // Whether the solver holds the layer as it is, so that it must not update its statistics.
  bool frozen() const;
  // The net's class_name entries.
  std::vector<std::string> class_names() const;
  // Logs a warning with the layer's name and line, once.
  void warn(const std::string& message);

  const Tensor& bottom(int i) const;
  // Whether the backward pass will ask for this bottom's gradient.
  bool needs_gradient(int i) const;
  void set_top(int i, const Tensor& value);
  // Makes top 0 bottom 0 itself.
  void pass_through();
  // Makes top 0 a formula of bottom 0, and its derivative the backward pass.
  void apply(const Expression& formula);
  void on_backward(std::function<void(Backward&)> record);

  // The layer's next parameter. Each recording finds the same one again.
  Parameter parameter(const Dims& sizes, const proto::FillerParameter& filler,
                      ParameterKind kind = ParameterKind::plain);
  // The parameter's values in type().
  Tensor operand(const Parameter& parameter) const;
  // An f32 tensor of this net's own, which starts as zeros and lasts from one pass to the next.
  // Solver states hold it. Each recording finds the same one again by its number and sizes.
  Tensor state(int number, const Dims& sizes);
  // Gives a statistic or a state its new value once the forward pass is over. The net joins the
  // updates of many layers into a few launches.
  void update(const Tensor& statistic, const Expression& value);
  // An f32 tensor that holds these values.
  Tensor constant(Array values);

  // The f32 tensor that the caller fills for top i. `sizes` hold until it gives others.
  Tensor input(int i, const Dims& sizes);

  // How many records have each label, in the images that bottom i stems from. Empty if it is
  // unknown.
  std::map<int, int64_t> label_counts(int i) const;
  // Bottom i as f32 indices of these sizes. A value outside 0..count-1, other than `ignore`, stops
  // the run with a message that names its record.
  Tensor indices(int i, const Dims& sizes, int64_t count, std::optional<int64_t> ignore = {});
};

// A gradient has the type and sizes of its value.
class Backward : public LayerCalls {
 public:
  using LayerCalls::LayerCalls;

  Tensor top(int i);
  // The same without storing it: for a loss, this is just its weight.
  Expression top_formula(int i) const;

  bool wants(int bottom) const;
  // Hands a bottom its gradient, if it is wanted. A tensor is not copied, and may be a view.
  void set_bottom(int i, const Expression& gradient);

  // Where a parameter's gradient goes: gradient = result + beta * gradient.
  struct Target {
    Tensor gradient;
    float beta = 0;
  };
  // Nothing if the parameter does not learn. Otherwise the caller must write it.
  std::optional<Target> target(const Parameter& parameter);
  // The parameter's gradient is the formula's sum over the other axes; the parameter's own start at
  // `axis` of `rank`.
  void sum_into(const Parameter& parameter, const Expression& formula, int axis, int rank);
};

struct Count {
  static constexpr int kMany = std::numeric_limits<int>::max();
  int least = 1;
  int most = least;
};

struct LayerTraits {
  Count bottoms;
  Count tops;
  // Its first top weighs 1 in the objective by default, and need not be named.
  bool loss = false;
};

// Defining one of these at namespace scope adds a type of layer.
class LayerType {
 public:
  using Function = std::function<void(Forward&)>;

  LayerType(const std::string& name, Function function, const LayerTraits& traits = {});

  const Function record;
  const LayerTraits traits;
};

// An axis that may count from the end, checked against the tensor.
int axis_of(const Tensor& x, int64_t axis);
// The product of the sizes of axes first..end-1.
int64_t count_of(const Tensor& x, int first, int end);
Dims sizes_of(const proto::BlobShape& shape);
// A new tensor in the layout that activations of this rank have.
Tensor new_activation(DataType type, const Dims& sizes);

}  // namespace cortado::framework
