// Runs a net over its data exactly once. The last batch may be partial, and has a pass of its own
// that is recorded for just that many samples. Several ranks share the batches out.
#pragma once

#include <functional>

#include "framework/net.hpp"

namespace cortado::framework {

struct OutputMeans {
  std::vector<double> outputs;  // the values of all outputs, one after another
  double loss = 0;
};

class WholeSet {
 public:
  // Hears of each batch once it has run, and returns whether to go on.
  using Visit = std::function<bool(const Pass& pass, int64_t first_sample, int64_t samples)>;

  // The passes also keep `blobs`. Throws unless the net's data layers agree on their sizes.
  explicit WholeSet(Net& net, std::set<std::string> blobs = {});

  int64_t size() const { return size_; }
  // That of the first batch.
  const Pass& pass() const { return passes_.front(); }

  // Returns false if `visit` did. It is called equally often on every rank, with 0 samples on one
  // that has no batch left, and must give the same answer on all.
  bool run(const Visit& visit);
  // A batch's result weighs as much as the batch has samples or, where a layer leaves some labels
  // out, as much as it scored.
  // Nothing if `visit` returned false. Throws if an output's size depends on the batch's.
  std::optional<OutputMeans> score(const Visit& visit);

 private:
  // An output that is a mean over some of the labels alone.
  struct Selective {
    std::string labels;  // the blob
    std::optional<int64_t> ignored;
    bool by_class = false;  // value i is the mean over the label i
  };

  void find_selective_outputs();
  // The weight of each output value of a pass that has run.
  std::vector<double> weights_of(const Pass& pass, int64_t samples) const;

  Net& net_;
  int64_t size_ = 0;
  int64_t batch_ = 0;
  std::vector<Pass> passes_;  // for a full batch, a partial one, or both
  std::map<std::string, Selective> selective_;
};

// The values of all outputs of a pass that has run, one after another.
std::vector<double> output_values(const Pass& pass, Stream& stream);
// How many those are.
size_t output_count(const Pass& pass);

}  // namespace cortado::framework
