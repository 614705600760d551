// For passes over a whole data set or a large array, before a run starts. No thread spins.
#pragma once

#include <cstdint>
#include <functional>

namespace cortado::data {

// Calls `visit` with each index below `count`, on a thread for each core. If one throws, the rest
// are given up and the exception reaches the caller.
void for_each_index(int64_t count, const std::function<void(int64_t)>& visit);

}  // namespace cortado::data
