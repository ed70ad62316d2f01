#include "ops/guest_scope.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/arange.h>

namespace headrace {
namespace {

// at::parallel_for is serial in code that is built without OpenMP, but libtorch's own loops are
// not.
void run_on_aten_threads(int count, const std::function<void(int)>& work) {
  const at::Tensor ids = at::arange(count, at::kInt);
  at::TensorIteratorConfig().add_const_input(ids).build().for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t size, int64_t /*outer_size*/) {
        for (int64_t i = 0; i < size; ++i) work(reinterpret_cast<const int32_t*>(data[0])[i]);
      },
      1);
}

}  // namespace

GuestScope::GuestScope() : threads_(at::get_num_threads(), run_on_aten_threads) {}

}  // namespace headrace
