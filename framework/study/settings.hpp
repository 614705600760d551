// What a study of a step, or a preview of a batch, is asked for.
#pragma once

#include "framework/config/settings.hpp"

namespace cortado::framework {

struct StudySettings {
  RunSettings run;
  std::string model;
  std::string weights;  // a list with commas
  std::string phase;    // TRAIN if empty
  double seconds = 1;   // roughly how long to time a step for
  float rate = 1e-3F;   // of a benchmark's seeded steps
  bool feed = false;    // each of a benchmark's timed steps loads a new batch
};

struct PreviewSettings {
  RunSettings run;
  std::string data;    // images to read in place of the net's own, or the folder of a fit
  std::string model;   // if there is none, the data is shown as it is
  std::string solver;  // in place of both: its net, with its seed and its validation share
  std::string phase = "TRAIN";
};

}  // namespace cortado::framework
