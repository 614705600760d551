// What the study commands find, as plain data. The JSON files hold these fields by these names,
// with times in seconds and sizes in bytes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cortado/graph.hpp"

namespace cortado::framework {

// What is run, and where. Times and losses can be compared only if all of it is the same.
struct Config {
  std::string device;
  std::string precision;
  std::string phase;
  int64_t batch = 0;
  size_t memory_limit = 0;
  std::string net_hash;
  std::string data_hash;  // of the first batch; bench alone sets this and the rest
  double rate = 0;
  bool feed = false;

  bool operator==(const Config&) const = default;
};

struct LayerInfo {
  std::string name;
  std::string type;
  std::vector<std::string> bottoms;
  std::vector<std::string> tops;
};

// One call of a primitive.
struct Launch {
  std::string layer;  // the main one, or "weights", "outputs" or "update"
  bool backward = false;
  std::vector<std::string> labels;  // "LAYER" or "LAYER backward", for all that it stands for
  std::string primitive;
  std::string problem;
  Choice choice;
  std::vector<Choice> others;  // each other engine's best offer, or why it declined
  std::vector<std::string> notes;
  std::string kind;  // "kernel", "cublas" or "copy"
  bool beside = false;
  bool recomputed = false;
  double flops = 0;
  double bytes = 0;
  double floor_seconds = 0;
  double seconds = 0;  // measured if the step was, else the cost model's estimate
};

// A stretch of a stream's time, while steps ran on freshly loaded batches.
struct Span {
  std::string name;
  double start = 0;
  double seconds = 0;
};

// The time of a step that loads its batch, and its parts. These are measured apart from the whole.
struct Timing {
  double step = 0;
  double kernels = 0;
  double cublas = 0;
  double copies = 0;
  double overlap = 0;  // what the second stream saves, as a negative time
  double data_wait = 0;
  double host = 0;
  double resident_step = 0;  // on a batch that stays on the device
  double event_cost = 0;     // what timing adds to a launch; already taken off each
  std::vector<Span> spans;

  double parts() const { return kernels + cublas + copies + overlap + data_wait + host; }
};

struct StepRecord {
  std::string name;
  Config config;
  double bytes_per_second = 0;
  double flops_per_second = 0;  // in this precision
  std::vector<LayerInfo> layers;
  std::vector<Launch> launches;
  std::vector<Placement> placements;
  size_t arena_bytes = 0;
  size_t fixed_bytes = 0;  // parameters, gradients, the solver's history, batches and results
  bool measured = false;
  Timing timing;
};

// The launches of one layer and direction, or of one primitive.
struct Share {
  int launches = 0;
  double seconds = 0;
  double floor_seconds = 0;
  std::string engines;  // by layer only: "conv_dgrad sm90:128x64, conv_wgrad ..."
};
using Shares = std::map<std::string, Share>;

struct Benchmark {
  std::string name;
  Config config;
  std::vector<double> windows;  // a step's seconds in each
  double seconds = 0;           // their median
  double spread = 0;            // their standard deviation, from the median absolute deviation
  double load = 0;              // see LoadMeter
  double waiting = 0;           // likewise; files do not hold it
  double cpu_seconds = 0;       // of all threads, in a step on the CPU; else 0
  size_t peak_bytes = 0;
  double first_loss = 0;
  double loss = 0;  // after kSeededSteps updates on the first batch
  Shares primitives;
  Shares layers;
};

constexpr int kSeededSteps = 4;

struct BenchRun {
  std::string cortado;
  std::string commit;
  std::string driver;
  std::vector<Benchmark> benchmarks;
};

// One stage of an ablation. One that did not fit has the bytes that it needs, and no time.
struct Stage {
  std::string name;
  double seconds = 0;
  size_t peak_bytes = 0;
  size_t launches = 0;
  double loss = 0;
};

// Points of iteration and value, by the metric's name.
using Curves = std::map<std::string, std::vector<std::pair<int64_t, double>>>;

// A fused launch counts towards its first label.
Shares shares_by_layer(const std::vector<Launch>& launches);
Shares shares_by_primitive(const std::vector<Launch>& launches);
// The bytes of the arena that hold something, at each launch.
std::vector<size_t> live_bytes(const StepRecord& step);

// Such as "12.3 us" and "4.56 ms".
std::string format_seconds(double seconds);
// Such as "LeNet: a training step at batch 64 in bf16 on NVIDIA H100".
std::string title_of(const std::string& name, const Config& config);

}  // namespace cortado::framework
