// Runs a net over its data exactly once. The last batch may be partial, and has a pass of its own
// that is recorded for just that many samples. Several ranks share the batches out.
#pragma once

#include <functional>

#include "framework/net/core.hpp"

namespace cortado::framework {

// The mean of one value of an output.
struct Score {
  Output output;
  std::optional<int64_t> index;  // if the output has several values
  double value = 0;

  // Such as "accuracy" or "by_class[2]".
  std::string name() const;
  // Such as "loss = 0.5 (* 1 = 0.5 loss)".
  std::string text() const;
};

struct Scores {
  std::vector<Score> outputs;
  double loss = 0;
};

// `values` are those of all the pass's outputs, one after another.
std::vector<Score> scores_of(const Pass& pass, const std::vector<double>& values);

class WholeSet {
 public:
  // Hears of each batch once it has run, and returns whether to go on.
  using Visit = std::function<bool(const Pass& pass, int64_t first_sample, int64_t samples)>;

  // The passes also keep `blobs`. Throws unless the net's data layers agree on their sizes.
  explicit WholeSet(NetCore& net, std::set<std::string> blobs = {});

  // Whether the net's data layers read sets of one size, in batches of one size.
  static bool suits(const NetCore& net);

  int64_t size() const { return size_; }
  // That of the first batch.
  const Pass& pass() const { return passes_.front(); }

  // Returns false if `visit` did. It is called equally often on every rank, with 0 samples on one
  // that has no batch left, and must give the same answer on all.
  bool run(const Visit& visit);
  // A batch's result weighs as much as the batch has samples or, where a layer leaves some labels
  // out, as much as it scored.
  // Nothing if `visit` returned false. An output whose size changes with the last batch's is left
  // out.
  std::optional<Scores> score(const Visit& visit);

 private:
  // An output that is a mean over some of the labels alone, or a weighted one.
  struct Selective {
    std::string labels;  // the blob
    std::optional<int64_t> ignored;
    bool by_class = false;  // value i is the mean over the label i
    std::vector<float> class_weights;
  };

  void find_selective_outputs();
  // The weight of each value of an output, in a pass that has run.
  std::vector<double> weights_of(const Pass& pass, const std::string& output,
                                 int64_t samples) const;

  NetCore& net_;
  int64_t size_ = 0;
  int64_t batch_ = 0;
  std::vector<Pass> passes_;  // for a full batch, a partial one, or both
  std::map<std::string, Selective> selective_;
};

}  // namespace cortado::framework
