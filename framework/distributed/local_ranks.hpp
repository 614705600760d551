// Ranks on one machine without MPI. The command runs itself once for each rank and supervises the
// copies, which meet in shared memory.
#pragma once

#include "framework/distributed/mpi/module.hpp"

namespace cortado::framework {

// Starts the ranks, passes signals on to them, and exits when they have. If one fails, it ends the
// others and exits with 1.
[[noreturn]] void supervise_local_ranks(int count);

// The collectives of a process that supervise_local_ranks() started, or null in any other.
const HostCollectives* local_collectives();

}  // namespace cortado::framework
