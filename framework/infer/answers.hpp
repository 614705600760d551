// Predictions and embeddings in the formats that other programs read.
#pragma once

#include <exception>

#include "framework/model.hpp"

namespace cortado::framework {

// What is shown of a prediction.
struct Answer {
  const Prediction& found;
  std::vector<int64_t> labels;
  std::string mask_file;

  float value(int64_t label) const;
};

// The `top` classes, the tags from `threshold` up, all numbers, or the classes that a mask holds.
std::vector<int64_t> labels_to_show(const Prediction& found, int top, double threshold);

// The `first` answer brings the start of the file along.
std::string answer_csv(const Answer& answer, bool first);
std::string answer_json(const Answer& answer, bool first);
constexpr const char* kEndOfAnswersJson = "\n]}\n";

// The SkippedImages that `run` throws, if it does, for when the output has been made whole.
std::exception_ptr skipped_in(const std::function<void()>& run);

// Writes the blob of each image as a row of NAME.npy, and its file as a line of NAME.files.txt.
void write_embeddings(const NetSource& source, const RunOptions& options, const std::string& blob,
                      const std::vector<std::string>& paths, const std::string& npy);

}  // namespace cortado::framework
