// Running as one of several ranks, which mpirun, srun or the program itself starts.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "framework/ranks.hpp"

namespace cortado::framework {

struct RankPlan {
  std::string gpus;   // a list such as "0,1", or "all"; with one rank for each
  int cpu_ranks = 1;  // if no GPUs are listed
  int timeout = 300;  // seconds that a rank waits for the others
};

// Joins the other ranks, and runs `work`. If the plan asks for several and no launcher has started
// them, this program first runs itself again for each, with the same arguments.
//
// A process on its own throws what `work` throws. One of several prints the message and exits with
// 1, as do all the others; so does one that has waited too long for them.
void run_as_rank(const RankPlan& plan,
                 const std::function<void(const std::shared_ptr<Ranks>&)>& work);

}  // namespace cortado::framework
