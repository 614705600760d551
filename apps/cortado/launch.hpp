// Running as one of the ranks that mpirun or srun started.
#pragma once

#include <functional>
#include <memory>

#include "framework/ranks.hpp"

namespace cortado::app {

// Joins the other ranks, if a launcher started any, and runs `work`. A process on its own throws
// what that throws. One of several prints the message and exits with 1, as do all the others; so
// does one that has waited `timeout` seconds for them.
void run_as_rank(int timeout,
                 const std::function<void(const std::shared_ptr<framework::Ranks>&)>& work);

}  // namespace cortado::app
