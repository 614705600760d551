// Where a classifier's scores are, and which of its classes are taken for which.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "framework/proto/model.pb.h"

namespace cortado::framework {

// The last SoftmaxWithLoss, Accuracy or Softmax layer, whose first bottom holds the class scores.
// With `labelled`, a Softmax does not count.
std::optional<int> scoring_layer(const proto::NetParameter& net, bool labelled);

// The labels of the `count` highest scores, highest first. NaN comes last.
std::vector<int64_t> top_classes(std::span<const float> scores, int64_t count);

class Confusion {
 public:
  explicit Confusion(proto::Classes classes) : classes_(std::move(classes)) {}

  // A row of scores for each label. Labels out of range are the ignored ones, and are left out.
  void add(const std::vector<float>& scores, const std::vector<float>& labels);

  // A line for each class that has samples: its accuracy, its counts and its name.
  std::string per_class() const;
  // A row for each true class, and a column for each predicted one. It hands over a row at a time.
  void write_csv(const std::function<void(std::string_view)>& write) const;

 private:
  proto::Classes classes_;
  int64_t count_ = 0;
  std::map<int64_t, std::map<int64_t, int64_t>> counts_;  // by true class, then by predicted
};

}  // namespace cortado::framework
