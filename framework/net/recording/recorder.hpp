// Walks a net's layers forward and then backward, and joins what they record into one graph. Not
// for layers themselves: they see Forward and Backward.
#pragma once

#include <deque>
#include <set>

#include "framework/layer.hpp"
#include "framework/net/core.hpp"

namespace cortado::framework {

std::vector<std::string> layer_types();
// Throws, with a suggestion or the reason that the type is refused.
const LayerType& find_layer_type(const std::string& name);

class Recorder {
 public:
  // What one top holds. A name that is written in place has a value for each write.
  struct Value {
    Tensor tensor;  // absent if it needs data that the caller left out
    int layer = 0;
    int top = 0;
    float loss_weight = 0;
    bool read = false;
    bool needs_gradient = false;
    std::optional<Expression> gradient;  // the sum of the contributions so far
    int feed_layer = -1;                 // the data layer that it stems from
  };

  struct LayerRecord {
    std::vector<Value*> bottoms;
    std::vector<Value*> tops;
    size_t parameters = 0;  // declared so far
    std::function<void(Backward&)> backward;
  };

  Recorder(NetCore& net, PassOptions options);
  virtual ~Recorder() = default;
  // Call it for each layer in turn, and then finish().
  void record_layer(int index);
  Pass finish();

  // Brings the sum of a value's gradients into a tensor of the value's type and layout.
  Tensor stored_gradient(Value& value);
  // These three say where parameters, their 16-bit copies and their gradients lie.
  virtual Parameter declare_parameter(int layer, const Dims& sizes,
                                      const proto::FillerParameter& filler, ParameterKind kind);
  virtual Tensor rounded(const Parameter& parameter);
  virtual Backward::Target gradient_target(const Parameter& parameter);
  Graph& graph() { return pass.routine->graph; }

  NetCore& net;
  const PassOptions options;
  Pass pass;
  std::deque<LayerRecord> layers;
  std::set<const ParameterRecord*> gradients_written;
  std::vector<Assignment> updates;                 // of statistics, not yet recorded
  std::set<std::pair<uint64_t, int64_t>> updated;  // their buffers and offsets

 protected:
  virtual bool take_given_data(int index);
  void record_updates();
  // From the gradients that the values hold, through every layer that they reach.
  void propagate_gradients();
  Value& value_named(const std::string& name) const { return *by_name_.at(name); }

 private:
  void connect(int index, const LayerType& type);
  void call(int index, const LayerType& type);
  void record_forward(int index);
  void record_results();
  void seed_gradients();
  void record_backward();
  Parameter share_or_add(int layer, size_t number, const Dims& sizes, ParameterRecord record);

  std::deque<Value> values_;
  std::map<std::string, Value*> by_name_;
};

}  // namespace cortado::framework
