// The convolution engines that serve all three passes.
#pragma once

#include "conv/task.hpp"
#include "core/engine.hpp"

namespace cortado {}  // namespace cortado
