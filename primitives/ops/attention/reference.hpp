// Attention from its definition, in double precision.
#pragma once

#include "plan/reference.hpp"
#include "cortado/attention.hpp"

namespace cortado::attention {

void forward_reference(const AttentionForward& p, Values& values);
void backward_reference(const AttentionBackward& p, Values& values);

}  // namespace cortado::attention
