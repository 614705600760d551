// Runs a net one batch at a time, for callers that wait for each. It keeps the passes that it has
// compiled, and knows whether the arena still holds a forward half.
#pragma once

#include <deque>
#include <optional>

#include "framework/net/core.hpp"

namespace cortado::framework {

class Net::Runner {
 public:
  explicit Runner(NetCore& net);

  void keep(const std::string& blob);
  float forward();
  float forward_backward();
  void backward(const std::map<std::string, Array>& seeds);
  void forget_forward() { forward_.reset(); }
  // Whether the net's last run was a backward pass of ours.
  bool has_gradients() const { return net_.last_run && net_.last_run == differentiated_.lock(); }

 private:
  enum class Kind { forward, whole, halves };

  // All that decides what is recorded, but for the kept blobs.
  struct Key {
    Kind kind = Kind::forward;
    std::set<std::string> seeds;
    std::map<std::string, Dims> inputs;

    bool operator==(const Key&) const = default;
  };

  // What a forward pass began from, so that it can be repeated.
  struct LastForward {
    int64_t number = 0;
    Inputs inputs, given_data;
    std::map<std::shared_ptr<Storage>, Array> states;
    std::shared_ptr<Pass> pass;
    int64_t activity = 0;  // the context's, just after it
  };

  std::shared_ptr<Pass> pass_for(Kind kind);
  Pass record(const Key& key);
  void run(const std::shared_ptr<Pass>& pass, int64_t number, std::optional<int> part);
  std::map<std::shared_ptr<Storage>, Array> read_states() const;
  void write_states(const std::map<std::shared_ptr<Storage>, Array>& states) const;
  void repeat_forward(const std::shared_ptr<Pass>& pass);
  // Around a run that writes the parameters' gradients.
  void begin_gradients();
  void end_gradients(bool seeded);

  NetCore& net_;
  RunContext& context_;
  std::set<std::string> kept_;
  bool expects_backward_;
  std::set<std::string> seeds_;  // the blobs that have had one, or are likely to
  std::deque<std::pair<Key, std::shared_ptr<Pass>>> passes_;  // the last used at the back
  std::optional<LastForward> forward_;
  std::weak_ptr<Pass> differentiated_;
};

}  // namespace cortado::framework
