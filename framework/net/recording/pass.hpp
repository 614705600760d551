// One recording of a net, and what to record.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "framework/net.hpp"
#include "framework/net/context.hpp"

namespace cortado::framework {

struct Pass;

struct PassOptions {
  bool backward = false;
  // For inference: what depends on the parameters alone is computed again only when
  // RunContext::run() sees that they may have changed.
  bool frozen = false;
  // The forward and the backward half are planned together, but are parts that run apart.
  bool halves = false;
  // Adds to the parameters' gradients, instead of overwriting them.
  bool accumulate = false;
  Tensor loss_scale;  // optional: one f32 that multiplies every gradient
  // The parameters' gradients live in the arena, for an update that joins the pass's graph.
  bool transient_gradients = false;
  // Called once the loss is recorded, before the backward pass is.
  std::function<void(Pass&)> after_loss;
  // Blobs whose values, and gradients, are wanted besides the outputs.
  std::set<std::string> blobs;
  // Those blobs get gradients even where no parameter needs them.
  bool all_gradients = false;
  // Blobs that take a gradient from the caller, besides the objective's.
  std::set<std::string> seeds;
  // A net with no loss is given the mean of its outputs as one.
  bool loss_by_default = false;
  // Tops of data layers that the caller has values for are inputs.
  bool given_data = false;
  // Above 0, only this many samples of each batch are used: for the end of a data set.
  int64_t samples = 0;
};

// Its tensors are packed f32 in `results`.
struct Pass {
  static constexpr int kForwardHalf = 0, kBackwardHalf = 1;

  std::shared_ptr<Routine> routine;
  std::shared_ptr<Storage> results;
  std::vector<Output> outputs;  // sorted by name, as Caffe numbers them
  Tensor loss;
  bool has_loss = false;
  std::map<std::string, Tensor> inputs;
  std::map<std::string, Tensor> seeds;
  std::map<std::string, Tensor> blobs;  // the outputs, and those asked for
  std::map<std::string, Tensor> gradients;
  std::map<std::string, Dims> sizes;  // of every blob
  std::vector<int> feeds;             // the layers whose batches it reads
  // What `inputs` hold on the device now.
  std::map<std::string, std::weak_ptr<const Array>> written;

  // How many values all outputs have.
  size_t output_count() const;
  // After a run: the values of all outputs, one after another.
  std::vector<double> output_values(Stream& stream) const;
  float loss_value(Stream& stream) const { return results->read(stream, loss).values[0]; }
};

}  // namespace cortado::framework
