// Training metrics as files: JSON Lines, and TensorBoard's events.
#pragma once

#include <memory>
#include <string>

#include "framework/solver.hpp"

namespace cortado::framework {

// A sink for Solver::set_metrics_sink(). Each call reaches the files before it returns, so a run
// can be watched, and a killed one loses nothing. Copies share the files.
class MetricsWriter {
 public:
  // Appends to the file, and makes a new event file in the folder. An empty name leaves that out.
  MetricsWriter(const std::string& lines_file, const std::string& events_folder);

  // A failed write is logged once and ends that file at a whole line, but the training goes on.
  void operator()(int64_t iteration, const Solver::Metrics& metrics) const;
  // Throws if that has happened.
  void require_whole() const;

 private:
  struct File;

  std::shared_ptr<File> lines_;
  std::shared_ptr<File> events_;
};

}  // namespace cortado::framework
