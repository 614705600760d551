// What the commands know of classifiers: where the scores are, what the classes are called, and
// which of them are taken for which.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/proto/net.pb.h"

namespace cortado::app {

// The last SoftmaxWithLoss, Accuracy or Softmax layer, whose first bottom holds the class scores.
// With `labelled`, a Softmax does not count. Throws if there is none.
int scoring_layer(const proto::NetParameter& net, bool labelled);

// Gives the net the class names of the last file of weights that has any, unless it has its own.
void adopt_class_names(proto::NetParameter& net, const std::vector<std::string>& weights);
// The label's name, or else its number.
std::string class_name(const std::vector<std::string>& names, int64_t label);

// The labels of the `count` highest scores, highest first. NaN comes last.
std::vector<int64_t> top_classes(const float* scores, int64_t classes, int64_t count);

// Quoted, if it needs to be.
std::string csv_field(const std::string& text);

class Confusion {
 public:
  explicit Confusion(std::vector<std::string> names) : names_(std::move(names)) {}

  // A row of scores for each label. Labels out of range are the ignored ones, and are left out.
  void add(const std::vector<float>& scores, const std::vector<float>& labels);

  // A line for each class that has samples: its accuracy, its counts and its name.
  std::string per_class() const;
  // A row for each true class, and a column for each predicted one.
  std::string csv() const;

 private:
  std::vector<std::string> names_;
  int64_t classes_ = 0;
  std::map<int64_t, std::map<int64_t, int64_t>> counts_;  // by true class, then by predicted
};

}  // namespace cortado::app
