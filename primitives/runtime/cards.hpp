// The cards that the library knows without seeing one, and GPUs that are limited to a lesser card.
//
// A limited GPU has that card's architecture and shared memory, so it is offered that card's
// engines. It keeps its own multiprocessors, memory and rates, and its name says what it is.
#pragma once

#include <string>

#include "cortado/device.hpp"

namespace cortado {

// Sets the rates that kernels sustain, from the card's name, architecture and multiprocessors, its
// highest clock, and its memory's peak rate.
void set_rates(Device& card, double hertz, double peak_bytes_per_second);

// `card` is a name that Device::described() takes. Throws if the GPU cannot stand in for it.
Device limited_to_card(const Device& gpu, const std::string& card);
// Without the engines that have no PTX, as CUDA_FORCE_PTX_JIT needs.
Device limited_to_ptx(const Device& gpu);

// The GPU as it was before any limit.
Device unlimited(const Device& device);
bool is_limited(const Device& device);

// Whether the cost models' numbers were measured on this kind of card.
bool costs_are_fitted(const Device& device);

}  // namespace cortado
