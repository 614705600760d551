// Scores trained weights on a set: what `cortado test` prints, and the worst mistakes.
#pragma once

#include "framework/infer/tally.hpp"
#include "framework/infer/whole_set.hpp"
#include "framework/model.hpp"

namespace cortado::framework {

struct Scoring {
  std::string data;  // a folder, list or database to read in place of the net's own
  // The name of a SourceParameter::Part of that list. Or HELD_OUT: `data` is the set that the
  // weights were trained on, and only its validation share is scored.
  std::string part;
  // Above 0, this many batches are run and logged. Otherwise each sample is scored once; a net
  // whose data is no such set runs 50 batches, or with `whole_set` is refused.
  int batches = 0;
  bool whole_set = false;
  bool needs_confusion = false;  // refuses a net that scores no classes
  int mistakes = 0;              // how many of the worst to keep
};

struct Results {
  Scores scores;        // the means of the net's own outputs
  int64_t samples = 0;  // 0 if the net reads no data set

  // If the net's layers show no task, the rest is empty.
  std::optional<data::Task> task;
  std::vector<std::string> names;  // of the classes, tags or columns, by label
  Measures measures;
  Confusion confusion;            // of samples or of pixels
  std::vector<Mistake> mistakes;  // the worst first
};

// Runs the TEST phase. It settles what `options` leaves unset.
Results score_set(NetSource source, const RunOptions& options, const Scoring& scoring = {});

}  // namespace cortado::framework
