// Seeded random convolution problems, in families that between them reach every engine.
#pragma once

#include <cstdint>

#include "verify/verify.hpp"

namespace cortado::test {

// The same seed always gives the same problem, fillers and tolerance. A problem has about
// `most_products` multiplications at most.
verify::Case random_conv_case(uint64_t seed, double most_products);

}  // namespace cortado::test
