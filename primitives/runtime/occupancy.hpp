// How blocks share a multiprocessor's shared memory.
#pragma once

#include <algorithm>

#include "cortado/device.hpp"

namespace cortado {

// The driver keeps this much for each block, beyond what the block asks for.
constexpr size_t kReservedSharedBytes = 1024;

// How many blocks of this much shared memory fit a multiprocessor, if registers allow `most`.
inline int resident_blocks(const Device& device, size_t shared_bytes, int most) {
  const size_t fit =
      (device.shared_bytes + kReservedSharedBytes) / (shared_bytes + kReservedSharedBytes);
  return static_cast<int>(std::clamp<size_t>(fit, 1, most));
}

// The shared memory that each of so many blocks on a multiprocessor can have.
inline size_t block_share(const Device& device, int resident) {
  return (device.shared_bytes + kReservedSharedBytes) / resident - kReservedSharedBytes;
}

}  // namespace cortado
