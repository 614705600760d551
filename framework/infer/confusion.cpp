#include "framework/infer/confusion.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "framework/log.hpp"
#include "framework/net/classes.hpp"
#include "framework/quoting.hpp"

namespace cortado::framework {

std::optional<int> scoring_layer(const proto::NetParameter& net, bool labelled) {
  for (int i = net.layer_size() - 1; i >= 0; --i) {
    const proto::LayerParameter& layer = net.layer(i);
    const bool scores = layer.type() == "SoftmaxWithLoss" || layer.type() == "Accuracy";
    if (scores && layer.bottom_size() >= 2) return i;
    if (labelled || layer.type() != "Softmax" || layer.bottom_size() != 1) continue;
    // One with a product behind it is attention.
    const auto multiplies = [](const auto& later) { return later.type() == "MatMul"; };
    if (std::none_of(net.layer().begin() + i, net.layer().end(), multiplies)) return i;
  }
  return std::nullopt;
}

std::vector<int64_t> top_classes(std::span<const float> scores, int64_t count) {
  const int64_t classes = std::ssize(scores);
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

void Confusion::add(const std::vector<float>& scores, const std::vector<float>& labels) {
  count_ = std::ssize(scores) / std::ssize(labels);
  for (int64_t i = 0; i < std::ssize(labels); ++i) {
    if (!(labels[i] >= 0 && labels[i] < count_)) continue;
    ++counts_[static_cast<int64_t>(labels[i])]
             [top_classes(std::span(scores).subspan(i * count_, count_), 1)[0]];
  }
}

std::string Confusion::per_class() const {
  std::string text = "accuracy    right  samples  class\n";
  for (const auto& [label, row] : counts_) {
    int64_t samples = 0;
    for (const auto& cell : row) samples += cell.second;
    const int64_t right = row.contains(label) ? row.at(label) : 0;
    text += fmt::format("{:8.4f} {:8} {:8}  {}\n", static_cast<double>(right) / samples, right,
                        samples, printable(class_name(classes_, label)));
  }
  return text;
}

void Confusion::write_csv(const std::function<void(std::string_view)>& write) const {
  std::string text = "true/predicted";
  for (int64_t j = 0; j < count_; ++j) text += "," + csv_field(class_name(classes_, j));
  write(text + "\n");
  for (int64_t i = 0; i < count_; ++i) {
    text = csv_field(class_name(classes_, i));
    std::vector<int64_t> row(count_);
    if (counts_.contains(i)) {
      for (const auto& [predicted, count] : counts_.at(i)) row[predicted] = count;
    }
    for (const int64_t count : row) text += count == 0 ? ",0" : "," + std::to_string(count);
    write(text + "\n");
  }
}

}  // namespace cortado::framework
