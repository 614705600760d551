// What the nets of one run share: a device and its stream, the parameters, one arena, the counters
// that a replayed graph reads, and the status that it writes.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "framework/net/author.hpp"
#include "framework/net/parameter_store.hpp"
#include "framework/runtime.hpp"

namespace cortado::framework {

// Words the message for a value that failed its check.
using Explain = std::function<std::string(int64_t pass, int64_t index, float value)>;

// A graph, the memory that it reads and writes, and what it compiles to.
struct Routine {
  Graph graph;
  std::map<std::string, Author> authors;  // by label
  std::map<int, Explain> explanations;    // by the tag of the check
  std::vector<std::shared_ptr<Storage>> storages;
  std::optional<Executable> executable;
  bool bound = false;
  // Every rank must get the same bits from it, so its engines are never chosen by timing.
  bool same_on_all_ranks = false;

  // The nodes that are added from now on are this author's.
  void begin(const Author& author);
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

// Gives the memory that a run would need at another batch size.
using MemoryProbe = std::function<MemoryNeed(int64_t batch, const RunOptions& options)>;

class RunContext {
 public:
  // Nothing in `options` is unset.
  explicit RunContext(const RunOptions& options);

  const RunOptions& options() const { return options_; }
  // The type of activations.
  DataType type() const;
  Math math() const;
  Ranks& ranks() const { return *options_.ranks; }
  Stream& stream() { return stream_; }
  ParameterStore& parameters() { return parameters_; }
  // These fill the parameters first, if nothing has yet.
  Array read(const Parameter& parameter);
  void write(const Parameter& parameter, const std::vector<float>& values);
  // For resuming: later passes draw from this seed.
  void set_seed(uint64_t seed) { options_.seed = seed; }

  // An empty routine that may use the parameters' values, the counters and the status.
  std::shared_ptr<Routine> new_routine();
  // Counts device memory that is allocated elsewhere.
  void reserve(size_t bytes) { reserved_bytes_ += bytes; }
  // Compiles the routines recorded so far, recomputing activations where that makes them fit.
  // Allocates no tensor.
  MemoryNeed compile();
  // Compiles, allocates and binds whatever is new. Throws if that does not fit.
  void prepare();
  // The same, and logs the memory. If it does not fit, throws with the largest batch that would.
  void prepare(int64_t batch, const MemoryProbe& need_at);
  // Queues one replay, of all parts or of one.
  void run(Routine& routine, std::optional<int> part = {});
  // Changes whenever the arena or the counters may have.
  int64_t activity() const { return activity_; }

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

  // Adds the check, after filling in its step, status and tag.
  void guard(Routine& routine, CheckRange check, Explain explain);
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
  std::vector<std::shared_ptr<Routine>> live_routines();
  int32_t* host_status() const { return static_cast<int32_t*>(host_status_.data()); }

  RunOptions options_;
  Stream stream_;
  ParameterStore parameters_;
  std::vector<std::weak_ptr<Routine>> routines_;
  Buffer arena_;
  size_t reserved_bytes_ = 0;
  size_t available_bytes_ = 0;
  int64_t activity_ = 0;
  // Whose preparations the arena holds, and from which values of the parameters.
  std::pair<const Routine*, int64_t> prepared_for_;

  std::shared_ptr<Storage> control_;
  Tensor counter_words_;
  DeviceCounters counters_;
  Tensor status_;
  int next_tag_ = 1;
  Buffer host_status_;
  Event status_copied_;
};

}  // namespace cortado::framework
