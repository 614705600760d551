#include "ops/conv/sm80/instances.cuh"

template struct cortado::conv::sm80::Kernels<cortado::f16>;
