// A net's step, set up to be timed or studied instead of trained.
#pragma once

#include <optional>

#include "apps/cortado/setup.hpp"
#include "framework/train/trainer.hpp"

namespace cortado::app {

// A training step with SGD, or in the TEST phase a forward pass. The seed is 0, and whatever data
// or loss the net lacks is stood in for.
class TimedStep {
 public:
  TimedStep(const proto::NetParameter& config, const framework::RunOptions& options);

  bool trains() const { return trainer_.has_value(); }
  framework::Trainer& trainer() { return *trainer_; }
  framework::Pass& pass() { return trainer_ ? trainer_->pass() : net.forward_pass(); }
  framework::Runtime& runtime() const { return net.runtime(); }
  // Once the runtime has compiled.
  Executable& executable() { return *pass().program->executable; }

  // Compiles and allocates, or throws with the largest batch that would fit.
  void prepare();

  // These run on whatever batch was last loaded.

  // Queues one step. At rate 0 the update does all its work, but the weights cannot drift to NaN.
  void queue(const framework::Counters& counters);
  // Of the last step. Throws if a check on the device has failed.
  float loss();
  // The seconds that a step takes in each window of `length` replays.
  std::vector<double> time_replays(int windows, int length);
  // The median seconds of each launch, when they run one after another between events.
  // `lead_in` replays before each repeat keep a GPU at the clock that it has under load.
  std::vector<double> time_launches(int repeats, int lead_in = 0);

  framework::Net net;

 private:
  std::optional<framework::Trainer> trainer_;
};

double median(std::vector<double> values);

}  // namespace cortado::app
