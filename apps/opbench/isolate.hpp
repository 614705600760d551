// Measures in a child process. A fault on the GPU spoils every later launch of its process, so the
// entries after one go to a new child.
#pragma once

#include <functional>

#include "opbench/measure.hpp"

namespace cortado::opbench {

// The caller must not have touched CUDA. `on_device` is called before the first row.
void measure_isolated(const std::vector<Entry>& entries, const MeasureOptions& options,
                      const std::function<Device()>& open_device,
                      const std::function<void(const std::string& name)>& on_device,
                      const std::function<void(const Json& row)>& on_row);

}  // namespace cortado::opbench
