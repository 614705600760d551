// What the nets of one run share: a device and its stream, the parameters, one arena, the counters
// that a replayed graph reads, and the status that it writes.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cortado/error.hpp"
#include "cortado/graph.hpp"
#include "cortado/pointwise.hpp"
#include "framework/parameters.hpp"
#include "framework/ranks.hpp"

namespace cortado::framework {

enum class Precision { fp32, tf32, bf16, fp16 };

Precision parse_precision(const std::string& name);
std::string precision_name(Precision precision);

struct RunOptions {
  Device device = Device::cpu();
  Precision precision = Precision::fp32;
  GraphOptions graph;
  size_t memory_limit = 0;  // all device bytes together; 0: what the device has free
  uint64_t seed = 0;
  // Several ranks need the same seed.
  std::shared_ptr<Ranks> ranks = std::make_shared<Ranks>();
  // Halves what the ranks send. The weights and the update stay FP32.
  bool reduce_in_bf16 = false;

  // Internal, from here on.

  // For timing: a missing data source gives random images, and a net with no loss gets one.
  bool stand_ins = false;
  // Gives even one rank the step of several, so that Solver::timeline() has its buckets.
  bool traced = false;
};

// Internal, from here on, but for Runtime's constructor.

// A graph, the memory that it reads and writes, and what it compiles to.
struct Program {
  Graph graph;
  std::vector<std::shared_ptr<Storage>> storages;
  std::optional<Executable> executable;
  bool bound = false;

  void use(const std::shared_ptr<Storage>& storage);
};

struct MemoryNeed {
  size_t needed = 0;
  size_t available = 0;

  bool fits() const { return needed <= available; }
};

// The values that change from one replay to the next.
struct Counters {
  int64_t pass = 0;          // batches that this net has run
  int64_t first_sample = 0;  // of this rank, within the global batch
  int64_t step = 0;          // updates made
  float rate = 0;
};

class Runtime {
 public:
  explicit Runtime(const RunOptions& options = {});

  const RunOptions& options() const { return options_; }
  // The type of activations.
  DataType type() const;
  Math math() const;
  Ranks& ranks() const { return *options_.ranks; }
  Stream& stream() { return stream_; }
  ParameterStore& parameters() { return parameters_; }
  // For resuming: later passes draw from this seed.
  void set_seed(uint64_t seed) { options_.seed = seed; }

  // An empty program that may use the parameters' values, the counters and the status.
  std::shared_ptr<Program> new_program();
  // Counts device memory that is allocated elsewhere.
  void reserve(size_t bytes) { reserved_bytes_ += bytes; }
  // Compiles the programs recorded so far, recomputing activations where that makes them fit.
  // Allocates no tensor.
  MemoryNeed compile();
  // Compiles, allocates and binds whatever is new. Throws if that does not fit.
  void prepare();
  // Queues one replay.
  void run(Program& program);

  // The counters, as the device sees them.
  struct DeviceCounters {
    Tensor key;  // for formula::uniform
    Tensor pass;
    Tensor step;
    Tensor rate;
  };
  const DeviceCounters& counters() const { return counters_; }
  // One small copy to the device.
  void set_counters(const Counters& counters);

  // Words the message for a value that failed its check.
  using Explain = std::function<std::string(int64_t pass, int64_t index, float value)>;
  // Adds the check, after filling in its step, status and tag.
  void guard(Graph& graph, CheckRange check, Explain explain);
  // An i32 that stays other than 0 from the first failed check on.
  Tensor failed() const { return status_.slice(0, 0, 1); }
  // Holds the counters and `failed`.
  const Storage& control() const { return *control_; }
  // Sets or clears `failed` by hand, which holds updates back.
  void hold_updates(bool hold);
  // Waits for the device, and throws if a check has failed.
  void check_status();
  // The same without waiting, and so some steps late.
  void poll_status();

 private:
  std::vector<std::shared_ptr<Program>> live_programs();
  int32_t* host_status() const { return static_cast<int32_t*>(host_status_.data()); }

  RunOptions options_;
  Stream stream_;
  ParameterStore parameters_;
  std::vector<std::weak_ptr<Program>> programs_;
  Buffer arena_;
  size_t reserved_bytes_ = 0;
  size_t available_bytes_ = 0;

  std::shared_ptr<Storage> control_;
  Tensor counter_words_;
  DeviceCounters counters_;
  Tensor status_;
  std::vector<Explain> explanations_;  // by tag - 1
  Buffer host_status_;
  Event status_copied_;
};

}  // namespace cortado::framework
