// What fit() chooses for a set and a model.
#pragma once

#include "data/sets/survey.hpp"
#include "framework/fit.hpp"
#include "framework/fit/body.hpp"

namespace cortado::framework {

struct Recipe {
  data::Survey set;
  data::Labelling labelling;
  Body body;

  double validation_share = 0;  // 0 if the set's own part is used
  bool skip_damaged = false;
  int64_t height = 0, width = 0;
  int64_t batch = 0;
  std::string precision;
  std::string augment;
  bool mirror = false;
  bool balance = false;
  std::string optimizer;
  double rate = 0;
  double fresh_rate_mult = 1;  // for the layers that start afresh
  std::string schedule;
  int epochs = 0;
  int test_epochs = 0;
  int patience = 0;  // in epochs
  std::string best_by;
  double best_margin = 0;
  int seed = 0;

  std::vector<FitChoice> choices;  // all of the above, as flags

  // Such as "412 images in 3 classes: cat, dog, fox".
  std::string found() const;
};

// Reads every image, and throws with all that is wrong with the set.
Recipe choose_recipe(const FitSettings& settings, bool on_gpu);

}  // namespace cortado::framework
