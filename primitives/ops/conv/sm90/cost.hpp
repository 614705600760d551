// What the Hopper engines' cost models share. The fitted() numbers are least-squares fits to the
// times of all candidates on cortado-opbench's sets, on an H100 and an H200.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/conv/sm90/task.hpp"
#include "plan/fitted.hpp"
#include "runtime/numeric.hpp"

namespace cortado::sm90 {

// The models count a multiprocessor's cycles, at the clock that the card holds at its power limit.
// With less to do it runs faster, so they charge part of a cycle for each one on the longest path,
// and the rest for each one that the average tensor core works.
inline double cycle_seconds(const Device& device) {
  return 4096 * device.processors / device.tensor_flops;
}

// What share of the windows' pixels lies in the padding. TMA is slower to zero those than to load
// the others.
inline double padding_share(const Task& task) {
  const ConvShape& shape = task.shape;
  double inside = 1;
  for (int axis = 0; axis < kConvAxes; ++axis) {
    const int64_t stride = shape.stride[axis];
    double pairs = 0;
    for (int64_t tap = 0; tap < shape.filter[axis]; ++tap) {
      const int64_t start = tap * shape.dilation[axis] - shape.pad[axis];
      const int64_t first = ceil_div(std::max<int64_t>(-start, 0), stride);
      const int64_t end = ceil_div(std::max<int64_t>(shape.input[axis] - start, 0), stride);
      pairs += static_cast<double>(std::max<int64_t>(std::min(end, shape.output[axis]) - first, 0));
    }
    const int64_t windows =
        task.pass == ConvPass::dgrad ? ceil_div(shape.input[axis], stride) : shape.output[axis];
    inside *= pairs / static_cast<double>(windows * shape.filter[axis]);
  }
  return 1 - inside;
}

// How much longer TMA takes for the last box of so many bytes of channels, as a share of a whole
// box's time. Such rows start in mid-line or even mid-sector, and end in zeros.
inline double ragged_box_delay(int64_t bytes) {
  if (bytes % 128 == 0) return 0;
  return fitted("box.ragged", 1.29) +
         fitted("box.zeros", 1.24) * (1 - static_cast<double>(bytes % 128) / 128) +
         (bytes % 32 != 0 ? fitted("box.mid_sector", 2.64) : 0);
}

// Such boxes are slower still when they miss L2, which each pixel's does once.
inline double ragged_miss_seconds(int64_t bytes, double pixels, const Device& device) {
  return fitted("box.miss_cycles", 6.14) * ragged_box_delay(bytes) * pixels / device.processors *
         cycle_seconds(device);
}

// The time that fprop's or dgrad's memory traffic takes. A result whose pixels end in mid-line
// costs more to write, and so does a fixed schedule, in which the slowest multiprocessor sets the
// pace.
inline double memory_seconds(const Task& task, const Device& device, bool fixed_schedule = true) {
  const Tensor& result = task.result();
  const bool whole_lines = result.sizes[1] / task.shape.groups * size_of(result.type) % 64 == 0;
  const double written = static_cast<double>(result.count() * size_of(result.type));
  return (fitted("memory.bytes", 1.13) * task.bytes() +
          ((fixed_schedule ? fitted("memory.fixed_schedule", 0.144) : 0) +
           (whole_lines ? 0 : fitted("memory.split_lines", 0.331))) *
              written) /
         device.bytes_per_second;
}

}  // namespace cortado::sm90
