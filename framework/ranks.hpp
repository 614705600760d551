// The processes that train one net together, and the collectives between them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "cortado/device.hpp"
#include "cortado/error.hpp"
#include "cortado/tensor.hpp"

namespace cortado::framework {

// An error that every rank throws at the same point, so that they can still part in good order.
struct SharedError : Error {
  using Error::Error;
};

// This class is one process on its own; a transport overrides the three virtual collectives.
// Every rank must make the same calls in the same order, so a branch that leads to one may depend
// only on what all ranks share.
class Ranks {
 public:
  Ranks() = default;
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  virtual ~Ranks() = default;

  int rank() const { return rank_; }
  int count() const { return count_; }
  // The ranks take batches from one stream in turn. This is the one for this rank's pass.
  int64_t batch_of(int64_t pass) const { return pass * count_ + rank_; }

  // Replaces f32 or bf16 values in the device's memory by their means, in the stream's order.
  virtual void average(void* /*values*/, DataType /*type*/, int64_t /*count*/, Stream& /*stream*/) {
  }
  // The sums of equally many values from each rank.
  virtual std::vector<double> sum(std::vector<double> values) { return values; }
  // Each rank's text, by rank.
  virtual std::vector<std::string> gather(const std::string& text) { return {text}; }

  // A transport may also choose this rank's GPU, where the config alone would take `configured`.
  virtual int own_gpu(int configured) const { return configured; }
  // All ranks call this together, before they average anything on their devices.
  virtual void connect(const Device& /*device*/) {}

  std::vector<double> mean(std::vector<double> values);
  // Runs an action that calls no collective. If it throws an Error on any rank, all ranks throw.
  void together(const std::function<void()>& action);
  // Throws on all ranks unless their texts are the same, quoting the first line that is not.
  void require_same(const std::string& text, const std::string& remedy);

 protected:
  // A transport sets these.
  int rank_ = 0;
  int count_ = 1;
};

}  // namespace cortado::framework
