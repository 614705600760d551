// Opening a net from a prototxt, from weights that carry it, or from both; and predicting with it.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "framework/config/overrides.hpp"
#include "framework/net.hpp"

namespace cortado::framework {

struct NetSource {
  // Either may be the name of a shipped model. With no weights, a pretrained one brings its own.
  std::string prototxt;              // empty: the net that the weights carry
  std::vector<std::string> weights;  // later files win
  // A TEST net is used as it was trained: the weights must have all its layers, their class names
  // hold, and variables that `overrides` leaves alone have the values that they had in training.
  proto::Phase phase = proto::TEST;
  Overrides overrides;
  proto::NetState state;  // stages and a level
  int64_t batch = 0;      // above 0, in place of the net's own
  std::string text;       // if not empty, what `prototxt` holds; no file of that name is read
  bool mirror = false;    // predictions and scores average each image and its mirror image
};

// Settles what `options` leaves unset. The net's data need not be there until it is read.
std::unique_ptr<Net> open_net(const NetSource& source, const RunOptions& options = {});

struct Image {
  std::string file;
  std::string bytes;  // if not empty, what the file holds; no file of that name is read
};
// `paths` are files or folders of them, or else all are lists. Throws if none is there.
std::vector<Image> images_in(const std::vector<std::string>& paths);

// Thrown at the end of a prediction that left bad files out, unless the net has `skip_damaged`. The
// results of all the others have been handed over by then.
struct SkippedImages : Error {
  using Error::Error;
};

struct Prediction {
  const std::string& file;
  // By label, of each class or tag. For a mask, the share of its pixels that each class has.
  std::span<const float> probabilities;
  // By label, of the classes, tags or numbers. One with no name has its label.
  const std::vector<std::string>& class_names;
  proto::SourceParameter::Task task = proto::SourceParameter::CLASSES;
  std::span<const float> numbers;  // for NUMBERS, in place of probabilities
  // For MASKS: the label of each pixel of the upright image, row by row.
  std::span<const uint8_t> mask;
  int64_t height = 0, width = 0;

  // The labels of the `count` likeliest classes, likeliest first.
  std::vector<int64_t> top(int64_t count) const;
};
using TakePrediction = std::function<void(const Prediction&)>;

// Prepares images as a test does, and hands over the net's answer for each, in order. For masks,
// the test's crop moves over the whole image.
void predict(const NetSource& source, const RunOptions& options, std::vector<Image> images,
             const TakePrediction& take);
// The same with the present parameters of a net of either phase.
void predict(Net& net, std::vector<Image> images, const TakePrediction& take);

// One image's part of a blob.
struct Embedding {
  const std::string& file;
  const Dims& sizes;  // without the batch's axis, and without axes of 1 at the end
  std::span<const float> values;
};
using TakeEmbedding = std::function<void(const Embedding&)>;

// As predict(), but runs only as far as the last layer that writes `blob`.
void embed(const NetSource& source, const RunOptions& options, const std::string& blob,
           std::vector<Image> images, const TakeEmbedding& take);

}  // namespace cortado::framework
