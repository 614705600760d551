// Convolution by its definition, in double precision.
#pragma once

#include "conv/task.hpp"
#include "core/reference.hpp"

namespace cortado {

void conv_reference(const ConvTask& task, Values& values);

}  // namespace cortado
