#include "framework/distributed/mpi/module.hpp"

#include <mpi.h>

namespace {

void start(int* rank, int* count) {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, rank);
  MPI_Comm_size(MPI_COMM_WORLD, count);
}

void average_floats(float* values, int count) {
  MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  int ranks = 1;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (int i = 0; i < count; ++i) values[i] /= static_cast<float>(ranks);
}

void sum_doubles(double* values, int count) {
  MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

void gather(const void* own, int bytes, void* all) {
  MPI_Allgather(own, bytes, MPI_BYTE, all, bytes, MPI_BYTE, MPI_COMM_WORLD);
}

void finish() {
  // A launcher may kill the rest once one rank is gone, and rank 0 may still be writing.
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();
}

void abort_all() { MPI_Abort(MPI_COMM_WORLD, 1); }

}  // namespace

extern "C"
    [[gnu::visibility("default")]] const cortado::framework::HostCollectives cortado_mpi_1 = {
        start, average_floats, sum_doubles, gather, finish, abort_all};
