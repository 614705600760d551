// The curves of a training run, from its log.
#pragma once

#include "data/files.hpp"
#include "framework/study/records.hpp"

namespace cortado::framework {

// A run that was resumed from a snapshot replaces what came after it.
void add_point(Curves& curves, const std::string& name, int64_t iteration, double value);

// Reads the lines that Caffe's solver logs, as ours does, into the names of the metrics files.
Curves curves_of_log(const std::vector<data::Line>& lines);

}  // namespace cortado::framework
