// The engines of attention. `cpu` and `general` take every valid problem.
#pragma once

#include "ops/attention/task.hpp"

namespace cortado::attention {

Offer cpu_engine(const Task& task, const Device& device);
Offer general_engine(const Task& task, const Device& device);
Offer sm80_engine(const Task& task, const Device& device);
Offer whole_head_engine(const Task& task, const Device& device);
Offer sm90_engine(const Task& task, const Device& device);
Offer sm90_whole_head_engine(const Task& task, const Device& device);

}  // namespace cortado::attention
