// A parameter, as layers and nets hand it round.
#pragma once

#include "cortado/tensor.hpp"
#include "data/array.hpp"
#include "framework/proto/filler.pb.h"

namespace cortado::framework {

using data::Array;

enum class ParameterKind {
  plain,      // stored row-major
  filter,     // stored channels last, as the fast convolution engines want
  statistic,  // written by its layer, never by the solver
};

struct ParameterRecord;

// A parameter as one layer sees it.
struct Parameter {
  Tensor value;                       // f32, in this layer's sizes
  ParameterRecord* record = nullptr;  // the same for all layers that share it
  bool lent = false;                  // another framework holds it, and gave it its first values
};

}  // namespace cortado::framework
