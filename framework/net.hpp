// A net: the layers of one phase, their parameters and their data.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "framework/proto/net.pb.h"
#include "framework/runtime.hpp"

namespace cortado::framework {

class NetCore;

// A top that no layer reads.
struct Output {
  std::string name;
  float loss_weight = 0;
};

class Net {
 public:
  // `config` has its layers selected (select_layers). Nets of one runtime share the parameters of
  // layers of the same name. Throws, naming the layer and its line, if the net makes no sense.
  Net(proto::NetParameter config, const std::shared_ptr<Runtime>& runtime);
  explicit Net(std::shared_ptr<NetCore> core);
  ~Net();

  const proto::NetParameter& config() const;
  // By label: the weights', the config's, or else the data's. Empty if none names them.
  std::vector<std::string> class_names() const;
  // Each distinct parameter once, in the order of Caffe's solver states.
  std::vector<Parameter> distinct_parameters() const;
  // The sizes that each blob will have in the next run.
  std::map<std::string, Dims> blob_sizes();

  Array read(const Parameter& parameter);
  void write(const Parameter& parameter, const std::vector<float>& values);
  // From the last backward pass or solver's step; zeros for a parameter that does not learn. Throws
  // if there was none, or if it was a step under a memory limit, which keeps no gradients.
  Array gradient(const Parameter& parameter);
  // Forgets the gradients that backward() has left for Solver::apply_update().
  void clear_gradients();

  // Values for a top of an Input layer. The sizes may change from one call to the next.
  //
  // A top of a data layer takes values too, in place of the layer's own. Layers that need one of
  // its other tops, such as a loss that needs labels, then run only if that has values as well.
  void set_input(const std::string& name, Array values);
  // Has the data layers read their own data again.
  void read_own_data();
  // The samples and labels that a MemoryData layer cycles through, from the first.
  void set_memory_data(const std::string& layer, Array samples, Array labels);

  // Running one batch at a time, and waiting for it. Compiled passes are kept by input sizes.

  // Also keeps this blob's value and gradient, from the next run on.
  void keep(const std::string& blob);
  // Both return the objective.
  float forward();
  float forward_backward();
  // The second half of the last forward(): the gradients of the objective, plus those that `seeds`
  // gives for blobs by name. If that pass did not leave what this one needs, as before a net's
  // first backward() with these seeds, it is repeated, with the same results.
  void backward(const std::map<std::string, Array>& seeds = {});

  // From the last run, or the last step of the net's solver.
  const std::vector<Output>& outputs() const;
  Array blob(const std::string& name);
  Array blob_gradient(const std::string& name);
  bool has_blob_gradient(const std::string& name) const;

  // For the framework's own parts.
  NetCore& core() const { return *core_; }

 private:
  class Runner;

  std::shared_ptr<NetCore> core_;
  std::unique_ptr<Runner> runner_;
};

}  // namespace cortado::framework
