// Attention from its definition, in double precision.
#pragma once

#include "cortado/attention.hpp"
#include "plan/reference.hpp"

namespace cortado::attention {

void forward_reference(const AttentionForward& p, Values& values);
void backward_reference(const AttentionBackward& p, Values& values);

}  // namespace cortado::attention
