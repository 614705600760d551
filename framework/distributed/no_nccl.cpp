// In place of nccl.cpp, where the build found no nccl.h.
#include "cortado/require.hpp"
#include "framework/distributed/nccl.hpp"

namespace cortado::framework {

std::unique_ptr<GpuRing> connect_gpus(Ranks& /*ranks*/, const Device& /*device*/,
                                      Neighbours /*neighbours*/, int /*timeout*/) {
  fail(
      "several GPUs need NCCL, and this build found no nccl.h; install libnccl-dev, or add NCCL's "
      "folder to CMAKE_PREFIX_PATH, and build again");
}

}  // namespace cortado::framework
