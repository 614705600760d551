// Launches whose blocks run in clusters, which Hopper and later cards have.
#pragma once

#include "cuda/kernel.cuh"

namespace cortado {

void launch_untyped(const void* kernel, const Launch& launch, unsigned cluster_blocks,
                    const Stream& stream, void** arguments);

// As launch(), in clusters of so many consecutive blocks.
template <class... Parameters>
void launch_clusters(void (*kernel)(Parameters...), const Launch& how, unsigned blocks,
                     const Stream& stream, std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  launch_untyped(reinterpret_cast<const void*>(kernel), how, blocks, stream, pointers);
}

}  // namespace cortado
