#include "apps/python/module.hpp"

#include <nanobind/stl/string.h>

#include "cortado/device.hpp"
#include "cortado/error.hpp"

NB_MODULE(_native, module) {
  using namespace cortado;
  // Programs may end with nets still alive.
  nanobind::set_leak_warnings(false);
  const nanobind::exception<Error> error(module, "Error", PyExc_RuntimeError);
  module.attr("__version__") = version();
  module.def("gpu_count", [] {
    const int count = cuda_device_count();
    for (int index = 0; index < count; ++index) {
      if (cuda_device_is_supported(index)) return count;
    }
    return 0;
  });
  python::define_operations(module);
  python::define_nets(module);
  python::define_fit(module);
  python::define_spec(module);
  python::define_hosted(module);
}
