// The parameters of all nets that share a runtime. They are views of flat buffers, so that the
// update is one launch and an all-reduce can work on slices.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "framework/net/storage.hpp"
#include "framework/parameters.hpp"

namespace cortado::framework {

// One distinct parameter, however many layers share it.
struct ParameterRecord {
  std::string name;  // of the first layer that has it, and its number there
  ParameterKind kind = ParameterKind::plain;
  Tensor value;  // f32
  proto::FillerParameter filler;
  std::optional<Array> preset;  // first values from the config, instead of the filler's
  std::optional<float> rate_mult;
  std::optional<float> decay_mult;
  // The solver sets these two.
  int64_t learning_steps = 0;  // above 0, it stays as it is after this many updates
  bool by_muon = false;

  bool learns() const { return kind != ParameterKind::statistic && rate_mult != 0.0F; }
};

// What the stored gradients hold.
struct GradientState {
  enum Kind { none, dropped, kept } kind = none;  // dropped: a step used them up in the arena
  int waiting = 0;                                // backward passes that no update has applied yet
  bool seeded = false;                            // one of those had a gradient of the caller's own
};

class ParameterStore {
 public:
  // `rounded_type` is that of the 16-bit copy of the weights, or f32 for none. Unless
  // `stores_rounded`, that copy has no memory, and each pass makes its own.
  ParameterStore(DataType rounded_type, bool stores_rounded);

  // Whether there is a 16-bit copy that every write to the weights must keep up.
  bool stores_rounded() const { return stores_rounded_; }

  // The record of this name, or null.
  ParameterRecord* find(const std::string& name);
  // Makes room for a record of these sizes, and sets its `value`.
  ParameterRecord& add(ParameterRecord record, const Dims& sizes);
  // Lets find() reach the record by this name too.
  void alias(const std::string& name, ParameterRecord& record) { by_name_[name] = &record; }

  // The same elements as `value`, in another of the flat buffers.
  static Tensor view_in(const Storage& flat, const Tensor& value);

  // Each holds one vector. All but `statistics` have the same length and layout, and take memory
  // only if a program uses them.
  const std::shared_ptr<Storage> weights, rounded, gradients, history, history2, statistics;

  // One f32 that undoes the loss scale that the stored gradients were made with, if a routine
  // uses one.
  const std::shared_ptr<Storage> gradient_unit;
  GradientState gradient_state;

  // Allocates and fills the values, the first time that it is called.
  void initialize(Stream& stream, uint64_t seed);
  // What the parameter's filler or config gives it.
  static std::vector<float> first_values(const ParameterRecord& record, uint64_t seed);
  Array read(Stream& stream, const Parameter& parameter) const;
  void write(Stream& stream, const Parameter& parameter, const std::vector<float>& values);
  // Zeros if the parameter does not learn.
  Array gradient(const Parameter& parameter, const ReadValues& read) const;

 private:
  bool stores_rounded_;
  std::deque<ParameterRecord> records_;
  std::map<std::string, ParameterRecord*> by_name_;
};

}  // namespace cortado::framework
