#include "base/parallel.h"
#include "bindings/bindings.h"
#include "plan/hardware/probe.h"

namespace headrace {

void bind_kernels(py::module_& module) {
  const auto measure_peak = [](DType dtype, int threads) {
    set_thread_count(threads);
    return probe_peak_flops(dtype);
  };
  module.def("measure_peak", measure_peak, py::call_guard<py::gil_scoped_release>());
}

}  // namespace headrace
