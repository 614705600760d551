// Training metrics as files: JSON Lines, and TensorBoard's events.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace cortado::app {

constexpr int kMetricsVersion = 1;

// Each call reaches the files before it returns, so a run can be watched, and a killed one loses
// nothing. Copies share the files.
class MetricsWriter {
 public:
  // Appends to the file, and makes a new event file in the folder. An empty name leaves that out.
  MetricsWriter(const std::string& lines_file, const std::string& events_folder);

  // A failed write is logged once and ends that file, but not the training.
  void operator()(int64_t iteration, const std::vector<std::pair<std::string, double>>& metrics);

 private:
  struct File {
    std::string path;
    std::shared_ptr<std::FILE> stream;

    void open(const std::string& name);
    void append(const std::string& bytes);
  };

  File lines_;
  File events_;
};

}  // namespace cortado::app
