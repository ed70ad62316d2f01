#include "kernels/cpu/kernels.h"

#include "base/parallel.h"
#include "base/system.h"
#include "bindings/bindings.h"

namespace headrace {

void bind_kernels(py::module_& module) {
  // FLOP/s of the multiply-adds that products of `dtype` are made of, with nothing else running.
  const auto measure_peak = [](DType dtype, int threads) {
    constexpr int64_t kRounds = 500'000;
    set_thread_count(threads);
    const double start_seconds = now_seconds();
    const double operations = cpu::supported_kernels().front()->spin_multiply_add(dtype, kRounds);
    return operations / (now_seconds() - start_seconds);
  };
  module.def("measure_peak", measure_peak, py::call_guard<py::gil_scoped_release>());
}

}  // namespace headrace
