// Convolution by its definition, in double precision.
#pragma once

#include "ops/conv/task.hpp"
#include "plan/reference.hpp"

namespace cortado {

void conv_reference(const ConvTask& task, Values& values);

}  // namespace cortado
