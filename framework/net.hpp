// A net: the layers of one phase, their parameters and their data.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "framework/proto/net.pb.h"
#include "framework/runtime.hpp"

namespace cortado::data {
class Feed;
class Prefetcher;
}  // namespace cortado::data

namespace cortado::framework {

struct Pass;

// Internal.
struct PassOptions {
  bool backward = false;
  // Adds to the parameters' gradients, instead of overwriting them.
  bool accumulate = false;
  Tensor loss_scale;  // optional: one f32 that multiplies every gradient
  // The parameters' gradients live in the arena, for an update that joins the pass's graph.
  bool transient_gradients = false;
  // Called once the loss is recorded, before the backward pass is.
  std::function<void(Pass&)> after_loss;
  // Blobs whose values, and gradients, are wanted besides the outputs.
  std::set<std::string> blobs;
  // Above 0, only this many samples of each batch are used: for the end of a data set.
  int64_t samples = 0;
};

// A top that no layer reads.
struct Output {
  std::string name;
  float loss_weight = 0;
};

// Internal. One recording of a net. Its tensors are packed f32 in `results`.
struct Pass {
  std::shared_ptr<Program> program;
  std::shared_ptr<Storage> results;
  std::vector<Output> outputs;  // sorted by name, as Caffe numbers them
  Tensor loss;
  std::map<std::string, Tensor> inputs;
  std::map<std::string, Tensor> blobs;  // the outputs, and those asked for
  std::map<std::string, Tensor> gradients;
  std::map<std::string, Dims> sizes;  // of every blob
  int64_t inputs_version = -1;
};

class Net {
 public:
  // `config` has its layers selected (select_layers). Nets of one runtime share the parameters of
  // layers of the same name. Throws, naming the layer and its line, if the net makes no sense.
  Net(proto::NetParameter config, std::shared_ptr<Runtime> runtime);
  ~Net();

  const proto::NetParameter& config() const { return config_; }
  // By label: the config's, or else the data's. Empty if neither names them.
  std::vector<std::string> class_names() const;
  // Each distinct parameter once, in the order of Caffe's solver states.
  std::vector<Parameter> distinct_parameters() const;

  Array read(const Parameter& parameter);
  void write(const Parameter& parameter, const std::vector<float>& values);
  // After a pass with `backward`. Zeros for a parameter that does not learn. Under a memory limit,
  // a solver's steps leave none unless snapshot_diff is set.
  Array gradient(const Parameter& parameter);

  // Values for a top of an Input layer. The sizes may change from one call to the next.
  void set_input(const std::string& name, Array values);
  // The samples and labels that a MemoryData layer cycles through, from the first.
  void set_memory_data(const std::string& layer, Array samples, Array labels);

  // Running one batch at a time, and waiting for it. Compiled passes are kept by input sizes.

  // Also keeps this blob's value and gradient, from the next run on.
  void keep(const std::string& blob);
  // Both return the objective.
  float forward() { return run_next(false); }
  float forward_backward() { return run_next(true); }
  // From the last run.
  const std::vector<Output>& outputs() const;
  Array blob(const std::string& name);
  Array blob_gradient(const std::string& name);

  // Internal, from here on.

  // What a layer keeps from one recording to the next.
  struct LayerState {
    std::string key;  // its name, made unique within the net
    std::vector<Parameter> parameters;
    std::map<std::pair<int, Dims>, std::shared_ptr<Storage>> states;  // see Forward::state()
    std::shared_ptr<data::Feed> feed;
    std::shared_ptr<Storage> batch;  // the feed's fields
    std::vector<Tensor> fields;
    int prefetch = 0;
    std::unique_ptr<data::Prefetcher> prefetcher;
  };

  const std::vector<LayerState>& layers() const { return layers_; }
  Runtime& runtime() const { return *runtime_; }
  // The first layer's feed, or null if no layer has one.
  const data::Feed* feed() const;
  // How long load() has waited for data so far.
  double seconds_waited() const;
  // The pass that forward() would run now, recorded but not compiled.
  Pass& forward_pass() { return cached_pass(false); }

  // For a solver, which adds its update to the pass and never waits.
  Pass record(const PassOptions& options);
  // Queues the copies of the counters and of this rank's batch for pass number `counters.pass`.
  void load(Pass& pass, Counters counters);
  uint64_t feed_key(const LayerState& layer) const;

 private:
  friend class Recorder;
  friend class Forward;

  struct CachedPass {
    bool backward = false;
    Pass pass;
  };

  Pass& cached_pass(bool backward);
  float run_next(bool backward);
  Array read_result(const std::string& name, std::map<std::string, Tensor> Pass::* results);

  proto::NetParameter config_;
  std::shared_ptr<Runtime> runtime_;
  std::vector<LayerState> layers_;
  std::map<std::string, Parameter> shared_;  // by `param { name }`
  std::map<std::string, Array> inputs_;      // with no values until the caller gives some
  int64_t inputs_version_ = 0;
  std::set<std::string> blob_names_;
  std::set<std::string> kept_;
  std::set<std::string> warnings_;
  std::deque<CachedPass> passes_;  // the last used at the back
  std::optional<Pass> last_run_;
  int64_t next_pass_ = 0;
};

}  // namespace cortado::framework
