#include "apps/cortado/classes.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "framework/log.hpp"
#include "framework/weights.hpp"

namespace cortado::app {

int scoring_layer(const proto::NetParameter& net, bool labelled) {
  for (int i = net.layer_size() - 1; i >= 0; --i) {
    const proto::LayerParameter& layer = net.layer(i);
    const bool scores = layer.type() == "SoftmaxWithLoss" || layer.type() == "Accuracy";
    if (scores && layer.bottom_size() >= 2) return i;
    if (!labelled && layer.type() == "Softmax" && layer.bottom_size() == 1) return i;
  }
  framework::fail(
      "{}: the net has no {}SoftmaxWithLoss or Accuracy layer to tell its class scores by",
      net.origin(), labelled ? "" : "Softmax, ");
}

void adopt_class_names(proto::NetParameter& net, const std::vector<std::string>& weights) {
  for (auto path = weights.rbegin(); path != weights.rend() && net.class_name().empty(); ++path) {
    for (const std::string& name : framework::read_class_names(*path)) net.add_class_name(name);
  }
}

std::string class_name(const std::vector<std::string>& names, int64_t label) {
  return label < std::ssize(names) ? names[label] : std::to_string(label);
}

std::vector<int64_t> top_classes(const float* scores, int64_t classes, int64_t count) {
  std::vector<int64_t> labels(classes);
  std::iota(labels.begin(), labels.end(), 0);
  const auto rank = [&](int64_t label) {
    return std::pair(std::isnan(scores[label]) ? INFINITY : -scores[label], label);
  };
  count = std::min(count, classes);
  std::partial_sort(labels.begin(), labels.begin() + count, labels.end(),
                    [&](int64_t a, int64_t b) { return rank(a) < rank(b); });
  labels.resize(count);
  return labels;
}

std::string csv_field(const std::string& text) {
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

void Confusion::add(const std::vector<float>& scores, const std::vector<float>& labels) {
  classes_ = std::ssize(scores) / std::ssize(labels);
  for (int64_t i = 0; i < std::ssize(labels); ++i) {
    if (!(labels[i] >= 0 && labels[i] < classes_)) continue;
    ++counts_[static_cast<int64_t>(labels[i])][top_classes(&scores[i * classes_], classes_, 1)[0]];
  }
}

std::string Confusion::per_class() const {
  std::string text = "accuracy    right  samples  class\n";
  for (const auto& [label, row] : counts_) {
    int64_t samples = 0;
    for (const auto& cell : row) samples += cell.second;
    const int64_t right = row.contains(label) ? row.at(label) : 0;
    text += fmt::format("{:8.4f} {:8} {:8}  {}\n", static_cast<double>(right) / samples, right,
                        samples, class_name(names_, label));
  }
  return text;
}

std::string Confusion::csv() const {
  std::string text = "true/predicted";
  for (int64_t j = 0; j < classes_; ++j) text += "," + csv_field(class_name(names_, j));
  for (int64_t i = 0; i < classes_; ++i) {
    text += "\n" + csv_field(class_name(names_, i));
    std::vector<int64_t> row(classes_);
    if (counts_.contains(i)) {
      for (const auto& [predicted, count] : counts_.at(i)) row[predicted] = count;
    }
    for (const int64_t count : row) text += "," + std::to_string(count);
  }
  return text + "\n";
}

}  // namespace cortado::app
