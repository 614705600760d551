// The parts of cortado._native. cortado/_native.pyi declares what they define.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "cortado/device.hpp"

namespace cortado::python {

namespace nb = nanobind;

void define_operations(nb::module_& module);
void define_nets(nb::module_& module);
void define_fit(nb::module_& module);
void define_spec(nb::module_& module);
void define_hosted(nb::module_& module);

// Python libraries give addresses and streams as integers.
inline void* pointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// The caller's cudaStream_t on this GPU. If it is being captured, that graph keeps `work` alive.
// The interpreter's lock guards these streams.
std::shared_ptr<Stream> callers_stream(int gpu, uintptr_t handle, std::shared_ptr<const void> work);

}  // namespace cortado::python
