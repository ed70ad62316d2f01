#include "ops/tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>

#include "base/error.h"

namespace headrace {

at::ScalarType scalar_type(DType dtype) {
  if (dtype == DType::kF32) return at::kFloat;
  return dtype == DType::kBF16 ? at::kBFloat16 : at::kHalf;
}

Tensor view_memory(std::byte* data, int64_t count, at::ScalarType type, c10::Device device) {
  const std::array sizes = {count};
  // With a target, ATen does not ask the driver where the memory is.
  return at::for_blob(data, sizes)
      .options(at::dtype(type).device(device))
      .target_device(device)
      .make_tensor();
}

Tensor view_bytes(std::span<std::byte> bytes, at::IntArrayRef shape, DType dtype,
                  c10::Device device) {
  return view_memory(bytes.data(), std::ssize(bytes) / size_of(dtype), scalar_type(dtype), device)
      .view(shape);
}

Tensor new_rows(const Tensor& like, int64_t cols, std::optional<DType> dtype) {
  const at::ScalarType type = dtype ? scalar_type(*dtype) : like.scalar_type();
  // A step of one token makes hundreds, and the dispatcher takes longer than the allocator.
  return like.is_cpu() ? Tensor(at::detail::empty_cpu({like.size(0), cols}, type))
                       : like.new_empty({like.size(0), cols}, type);
}

Tensor columns_of(const Tensor& matrix, int64_t first, int64_t count) {
  HEADRACE_CHECK(matrix.dim() == 2 && first >= 0 && first + count <= matrix.size(1),
                 "expected {} columns, got {}", first + count, c10::str(matrix.sizes()));
  return at::native::as_strided_tensorimpl(matrix, {matrix.size(0), count}, matrix.strides(),
                                           matrix.storage_offset() + first * matrix.stride(1));
}

Tensor to_tensor(std::span<const int64_t> values, c10::Device device) {
  return at::tensor(at::IntArrayRef(values.data(), values.size()), at::kLong).to(device);
}

Tensor to_int32(const std::vector<int32_t>& values, c10::Device device) {
  return at::tensor(values, at::kInt).to(device);
}

Matrix to_matrix(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const at::ScalarType type = tensor.scalar_type();
  HEADRACE_CHECK(tensor.dim() <= 2 && (type == at::kFloat || type == at::kBFloat16),
                 "a kernel expected an fp32 or bf16 matrix, got {} of {} dimensions",
                 tensor.toString(), tensor.dim());
  const bool vector = tensor.dim() == 1;
  return {.data = tensor.data_ptr(),
          .dtype = type == at::kFloat ? DType::kF32 : DType::kBF16,
          .rows = vector ? 1 : tensor.size(0),
          .cols = tensor.size(-1),
          .row_stride = vector ? tensor.size(0) : tensor.stride(0),
          .col_stride = tensor.size(-1) == 1 ? 1 : tensor.stride(-1)};
}

IndexedRows to_indexed_rows(const Tensor& matrix, const Tensor& indices) {
  return {matrix.data_ptr<float>(), matrix.stride(0), data_or_null<int32_t>(indices)};
}

void expect_indices(const char* operation, const Tensor& indices, int64_t items, int64_t rows) {
  const auto is_a_row = [rows](int64_t row) { return row >= 0 && row < rows; };
  HEADRACE_CHECK(
      !indices.defined()
          ? rows == items
          : indices.numel() == items && indices.is_contiguous() &&
                (!indices.is_cpu() ||
                 std::ranges::all_of(std::span(indices.data_ptr<int64_t>(), items), is_a_row)),
      "{}: expected {} items, each with one of {} rows", operation, items, rows);
}

void expect_rows(const char* operation, const char* argument, const Tensor& tensor, int64_t rows,
                 int64_t cols, std::optional<at::ScalarType> type) {
  if (!tensor.defined()) return;
  const at::ScalarType expected = type.value_or(tensor.scalar_type());
  HEADRACE_CHECK(tensor.sizes() == at::IntArrayRef({rows, cols}) &&
                     (cols == 1 || tensor.stride(1) == 1) && tensor.scalar_type() == expected,
                 "{}: expected {} as {} [{}, {}] with contiguous rows, got {} {} with strides {}",
                 operation, argument, c10::toString(expected), rows, cols,
                 c10::toString(tensor.scalar_type()), c10::str(tensor.sizes()),
                 c10::str(tensor.strides()));
}

}  // namespace headrace
