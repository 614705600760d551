// What lasts from one recording of a net to the next: its layers' parameters, states and data.
// Net, the solver and the study commands each record passes of their own from one of these.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "data/feed/prefetcher.hpp"
#include "data/formats/dataset.hpp"
#include "framework/net/recording/pass.hpp"
#include "framework/proto/model.pb.h"

namespace cortado::framework {

// What a data layer does if its source is not there.
enum class MissingData {
  refuse,
  defer,     // refuses only when it is to be read, if the size of its samples is known
  stand_in,  // makes something up, of a guessed size if need be
};

using OpenImages = std::function<std::unique_ptr<data::Dataset>(const data::Decoding&)>;

struct DataOptions {
  MissingData missing = MissingData::refuse;
  // If set, the layer of images reads these in place of its source, in order and never mirrored.
  OpenImages images;
  // If set, it reads this folder, list or database in place of its own.
  std::string source;
};

struct LayerState {
  std::string key;  // its name, made unique within the net
  std::vector<Parameter> parameters;
  std::map<std::pair<int, Dims>, std::shared_ptr<Storage>> states;  // see Forward::state()
  bool frozen = false;                                              // by the solver

  // Of a data layer.
  std::shared_ptr<data::Feed> feed;
  std::shared_ptr<Storage> batch;  // the feed's fields
  std::vector<Tensor> fields;
  int prefetch = 0;
  std::unique_ptr<data::Prefetcher> prefetcher;
  proto::TrainedImages images;    // as far as they are known
  bool shuffles_unasked = false;  // all such layers of a net keep in step
  bool shuffles_as_asked = false;
  bool stands_in = false;
  std::string guess;           // says so, if the size of its images was made up
  std::string missing;         // why its data cannot be read, if it cannot
  int64_t classes_scored = 0;  // by the layers that read its labels
};

using Inputs = std::map<std::string, std::shared_ptr<const Array>>;

class NetCore {
 public:
  // Throws, naming the layer and its line, if the net makes no sense.
  NetCore(proto::NetParameter net, std::shared_ptr<RunContext> shared, DataOptions options = {});
  NetCore(const NetCore&) = delete;
  NetCore& operator=(const NetCore&) = delete;
  ~NetCore();

  // For a net that is built a layer at a time, by a Recorder of the caller's.
  void add_layer(proto::LayerParameter layer);

  // The first layer's feed, or null if no layer has one.
  const data::Feed* feed() const;
  uint64_t feed_key(const LayerState& layer) const;
  // How long load() has waited for data so far.
  double seconds_waited() const;
  // Stops a layer's threads, so that its feed may change.
  void stop_feeding(LayerState& layer) const;
  // Throws if a source is missing or its labels cannot be trusted.
  void require_data() const;

  // Each distinct parameter once, in the order of Caffe's solver states.
  std::vector<Parameter> distinct_parameters() const;
  // What recurrent layers carry from one pass to the next, by a name that is the same in each run.
  std::map<std::string, std::shared_ptr<Storage>> states() const;
  // Logs a warning with the layer's name and line, once.
  void warn(int layer, const std::string& message);

  Pass record(const PassOptions& options);
  // Queues the copies of the counters, the inputs and this rank's batch number `counters.pass`.
  void load(Pass& pass, Counters counters);

  proto::NetParameter config;
  const std::shared_ptr<RunContext> context;
  const DataOptions data;
  std::vector<LayerState> layers;
  std::map<std::string, Parameter> shared;  // by `param { name }`
  std::map<std::string, Dims> first_sizes;  // of the blobs, before any input was given
  Inputs inputs;                            // with no values until the caller gives some
  Inputs given_data;                        // in place of the tops of data layers

  proto::Classes classes;   // see classes.hpp
  std::string label_fault;  // why a source cannot be lined up with them, if one cannot
  proto::Model trained;     // what the last weights that were loaded carried

  // Where Net's runs and a solver's steps meet.
  std::shared_ptr<Pass> last_run;
  int64_t next_pass = 0;
  bool accumulates = false;  // Net::backward() adds to the gradients that wait for an update

 private:
  std::map<std::string, int> name_counts_;
  std::set<std::string> warnings_;
};

// For a net that is only recorded or read, and never run. Layers record the same for every device.
RunOptions recording_options(Precision precision = Precision::fp32);
// With no layers yet, and those options. See NetCore::add_layer().
std::unique_ptr<NetCore> empty_net(proto::Phase phase, Precision precision = Precision::fp32,
                                   DataOptions data = {});

}  // namespace cortado::framework
