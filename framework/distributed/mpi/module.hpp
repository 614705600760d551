// What the command needs of MPI. It lives in a module that is opened only under a launcher, so the
// command starts where MPI is not installed. MPI's own handler ends the job if a call fails.
#pragma once

namespace cortado::framework {

// Ranks that the command starts itself have these too, over shared memory.
struct HostCollectives {
  void (*start)(int* rank, int* count);
  // In place.
  void (*average_floats)(float* values, int count);
  void (*sum_doubles)(double* values, int count);
  // `all` receives `bytes` from each rank.
  void (*gather)(const void* own, int bytes, void* all);
  // Waits for all ranks.
  void (*finish)();
  // Ends all ranks, with the status 1.
  void (*abort)();
};

// The name of the module's HostCollectives. Its number changes whenever the struct does.
constexpr const char* kMpiModuleSymbol = "cortado_mpi_1";

}  // namespace cortado::framework
