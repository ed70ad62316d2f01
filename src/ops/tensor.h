#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "base/dtype.h"
#include "kernels/kernels.h"

// Operations work on matrices with a row per token, and write into tensors that the caller gives
// them. An undefined tensor stands for an absent argument. Each operation checks its arguments,
// then runs a tuned kernel or else its reference in plain ATen. Both compute in fp32 and round
// once, though a GPU's libraries may round more often. None waits for its device.
namespace headrace {

using Tensor = at::Tensor;

at::ScalarType scalar_type(DType dtype);

// Tensors over memory that someone else owns. One extent of `shape` may be -1.
Tensor view_memory(std::byte* data, int64_t count, at::ScalarType type, c10::Device device);
Tensor view_bytes(std::span<std::byte> bytes, at::IntArrayRef shape, DType dtype,
                  c10::Device device = c10::kCPU);

// An uninitialised matrix with the rows and device of `like`, and its type unless one is given.
Tensor new_rows(const Tensor& like, int64_t cols, std::optional<DType> dtype = std::nullopt);

// A view of some columns of a matrix. It passes by ATen's dispatcher, and so by autograd.
Tensor columns_of(const Tensor& matrix, int64_t first, int64_t count);

// Copies. They wait for the device, so they have no place inside a pass.
Tensor to_tensor(std::span<const int64_t> values, c10::Device device);
Tensor to_int32(const std::vector<int32_t>& values, c10::Device device);

// The kernels' view of a vector or matrix.
Matrix to_matrix(const Tensor& tensor);

template <class T>
T* data_or_null(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

// Of an fp32 matrix, and int32 indices that may be absent.
IndexedRows to_indexed_rows(const Tensor& matrix, const Tensor& indices);

// Throws unless each of `items` has one of `rows`: by its int64 index, or its own where those are
// absent. A kernel trusts its indices, and only those on the host are cheap to look at.
void expect_indices(const char* operation, const Tensor& indices, int64_t items, int64_t rows);

// Throws unless `tensor` is absent, or a matrix of this shape whose rows are contiguous.
void expect_rows(const char* operation, const char* argument, const Tensor& tensor, int64_t rows,
                 int64_t cols, std::optional<at::ScalarType> type = std::nullopt);

}  // namespace headrace
