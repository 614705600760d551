// Running as one of several ranks, which mpirun, srun or the command itself starts.
#pragma once

#include <functional>
#include <memory>

#include "apps/cortado/commands.hpp"
#include "framework/ranks.hpp"

namespace cortado::app {

// This class is one process on its own, which -gpu names a GPU for as in any other command.
class LaunchedRanks : public framework::Ranks {
 public:
  // This rank's GPU, as -gpu would name it, out of a list, "all", or "" for all.
  virtual std::string own_gpu(const std::string& list) const { return list; }
  // All ranks call it together, before they average anything on their GPUs.
  virtual void connect(const Device& /*gpu*/, const std::string& /*list*/) {}
};

// Joins the other ranks, after starting them if the flags ask for several and no launcher has, and
// runs `work`. A process on its own throws what that throws. One of several prints the message and
// exits with 1, as do all the others; so does one that has waited too long for them.
void run_as_rank(const NetFlags& flags,
                 const std::function<void(const std::shared_ptr<LaunchedRanks>&)>& work);

}  // namespace cortado::app
