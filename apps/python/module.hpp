// The parts of cortado._native. cortado/_native.pyi declares what they define.
#pragma once

#include <nanobind/nanobind.h>

namespace cortado::python {

namespace nb = nanobind;

void define_operations(nb::module_& module);
void define_nets(nb::module_& module);
void define_spec(nb::module_& module);

}  // namespace cortado::python
