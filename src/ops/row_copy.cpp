#include "ops/row_copy.h"

#include "ops/kernel_choice.h"

namespace headrace {

void copy_rows(const Tensor& from, const Tensor& picks, const Tensor& to, const Tensor& places) {
  const int64_t items = (picks.defined() ? picks : from).size(0);
  expect_rows("copy_rows", "the source", from, from.size(0), to.size(1), to.scalar_type());
  expect_rows("copy_rows", "the result", to, to.size(0), from.size(1));
  expect_indices("copy_rows", picks, items, from.size(0));
  expect_indices("copy_rows", places, items, to.size(0));
  if (items == 0) return;
  const Kernels* kernels = kernels_for(Operation::kRowCopy, {to, from, picks, places});
  if (kernels == nullptr) {
    const Tensor rows = picks.defined() ? from.index_select(0, picks) : from;
    places.defined() ? to.index_copy_(0, places, rows) : to.copy_(rows);
    return;
  }
  const int64_t size = to.element_size();
  kernels->copy_rows({static_cast<const std::byte*>(from.data_ptr()), from.stride(0) * size,
                      static_cast<std::byte*>(to.data_ptr()), to.stride(0) * size,
                      to.size(1) * size, items, data_or_null<int64_t>(picks),
                      data_or_null<int64_t>(places)});
}

}  // namespace headrace
