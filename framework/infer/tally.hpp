// Holds a net's answers against the labels, a batch at a time, and gives the task's usual measures.
#pragma once

#include "framework/infer/confusion.hpp"
#include "framework/infer/head.hpp"
#include "framework/net/core.hpp"

namespace cortado::framework {

// docs/reference/results.md defines them. A value that has no meaning, such as the average
// precision of a tag that no sample has, is NaN.
struct Measures {
  std::vector<std::pair<std::string, double>> overall;

  // A class, a tag or a column of numbers.
  struct Row {
    int64_t label = 0;
    int64_t count = 0;           // of the samples or pixels that truly have it
    std::vector<double> values;  // by column
  };
  std::vector<std::string> columns;
  std::vector<Row> rows;  // of the labels that are true or predicted somewhere
};

// A sample that the net got wrong.
struct Mistake {
  int64_t sample = 0;
  // How far the predicted class's score is above the true one's; the sum of the wrong tags' or the
  // numbers' distances from the truth; or the share of a mask's pixels that are wrong.
  double error = 0;
  std::string truth, prediction;           // in words
  data::Record true_mask, predicted_mask;  // one plane of labels each, for masks

  // score_set() fills these in.
  std::string file;    // or the record's place in its database
  data::Record image;  // as the net saw it; with no sizes if the net reads no images
};

class Tally {
 public:
  // Nothing if the net's layers show no task.
  static std::optional<Tally> of(const NetCore& net);

  data::Task task() const { return task_; }
  // Those that a pass must keep.
  std::set<std::string> blobs() const { return {head_.scores, head_.labels}; }
  // Of the classes, tags or columns, by label.
  std::vector<std::string> names() const;

  // Counts a pass that has run. Returns its mistakes, numbered within the batch.
  std::vector<Mistake> add(const Pass& pass);
  // Of all that the ranks have counted. They call it together.
  Measures measures(Ranks& ranks) const;
  // This rank's, for classes and masks.
  const Confusion& confusion() const { return confusion_; }

 private:
  // One tag of one sample, or one of its numbers.
  struct Answer {
    float given, truth;
  };

  Tally(const NetCore& net, Head head, data::Task task);

  int64_t columns() const;
  std::vector<Mistake> add_classes(const Array& scores, const Array& labels);
  std::vector<Mistake> add_targets(const Array& scores, const Array& targets);
  Measures class_measures(Ranks& ranks) const;
  Measures target_measures(Ranks& ranks) const;

  const NetCore* net_;
  Head head_;
  data::Task task_;
  Confusion confusion_;
  std::vector<std::vector<Answer>> answers_;  // by column
};

}  // namespace cortado::framework
