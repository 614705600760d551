// The threads that run parallel loops.
//
// OpenMP ends a loop only when every thread has come by, and spins for milliseconds meanwhile. On a
// busy machine each loop then costs a time slice. Here nobody waits for a thread that has not
// begun: whoever is free does its part. Threads spin briefly, and then sleep.
#pragma once

#include <functional>

namespace cortado {

// Calls part(0) to part(parts - 1), at once as far as there are free cores, so no part may wait for
// another. On a quiet machine each goes to the thread that had it last time, which has its data in
// cache. An exception reaches the caller, after all parts have ended.
//
// Each calling thread has helpers of its own. A call from within a part uses none.
void run_parts(int parts, const std::function<void(int)>& part);

}  // namespace cortado
