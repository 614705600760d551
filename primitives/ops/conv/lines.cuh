// 32-bit addressing for the fast engines. An element of the gathered operand (implicit_gemm.hpp) is
// where a pixel's Line meets a tap's: their offsets add, and so do their places.
//
// A place packs the three coordinates into one word, each in a field with a sign bit of its own,
// so that one test of a few instructions checks all six borders.
#pragma once

#ifndef __CUDACC_RTC__
#include <string>
#include <vector>
#endif

#include "cuda/kernel.cuh"
#include "ops/conv/implicit_gemm.hpp"

namespace cortado::conv {

// Negative offsets wrap around, and the sums of those that are inside the source do not.
struct alignas(16) Line {
  uint32_t source;
  uint32_t place;
  uint32_t other;  // a pixel's offset in the target, or a tap's in the filter
  uint32_t extra;  // a pixel's offset in the addend, or how many channels a tap's chunk has

  CORTADO_HOST_DEVICE void add(uint32_t times, const Line& step) {
    source += times * step.source;
    place += times * step.place;
    other += times * step.other;
    extra += times * step.extra;
  }
};

struct PhaseLines {
  Line first_pixel;
  Divisor rows[kConvAxes];
  Divisor taps[kConvAxes];
  uint32_t first_tap;  // in the filter
  uint32_t pixels;     // over the whole batch
  uint32_t chunks;     // over all taps
};

// The Lines of up to kMostPhases phases. A tap's channels are cut into chunks, which have a Line
// each; the last may be short.
struct LineMap {
  static constexpr int kMostPhases = 9;

#ifndef __CUDACC_RTC__
  // Why the task cannot be addressed this way, or "".
  static std::string obstacle(const ConvTask& task);
  // As many maps as the phases need; each is one launch. A matrix product can be dealt into the
  // phases of `other`, which has the same target.
  static std::vector<LineMap> cover(const ImplicitGemm& gemm, int chunk_channels,
                                    const ImplicitGemm* other = nullptr);
#endif

  CORTADO_DEVICE Line pixel(const PhaseLines& phase, uint32_t index) const {
    Line line = phase.first_pixel;
#pragma unroll
    for (int axis = kConvAxes - 1; axis >= 0; --axis) {
      line.add(phase.rows[axis].split(index), row_steps[axis]);
    }
    line.add(index, image_step);
    return line;
  }

  // Past the last chunk, the Line has no channels.
  CORTADO_DEVICE Line tap(const PhaseLines& phase, uint32_t index) const {
    const bool present = index < phase.chunks;
    const uint32_t channel = tap_chunks.split(index) * chunk_channels;
    Line line = {.other = phase.first_tap};
    line.add(channel, channel_step);
#pragma unroll
    for (int axis = kConvAxes - 1; axis >= 0; --axis) {
      line.add(phase.taps[axis].split(index), tap_steps[axis]);
    }
    line.extra = present ? min(channels - channel, chunk_channels) : 0;
    return line;
  }

  // Whether the sum of a pixel's place and a tap's lies in the source.
  CORTADO_DEVICE bool inside(uint32_t place) const {
    return (place & (mirror - place) & signs) == signs;
  }

  Line image_step;
  Line channel_step;
  Line row_steps[kConvAxes];
  Line tap_steps[kConvAxes];
  uint32_t signs;   // each field's top bit, which is set while the field is not negative
  uint32_t mirror;  // less a place, gives the distances to the far borders
  uint32_t channels;
  uint32_t chunk_channels;
  Divisor tap_chunks;
  Divisor phase_count;
  PhaseLines phases[kMostPhases];
};

}  // namespace cortado::conv
