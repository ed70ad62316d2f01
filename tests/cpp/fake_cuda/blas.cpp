// cuBLAS's products, with the checks that its manual lists.

#include <ATen/ops/from_blob.h>
#include <cublas_api.h>

#include "fake_cuda/card.h"

namespace fake_cuda {
namespace {

// Column-major matrices of [rows, cols], after `operation`.
struct Operand {
  const void* data;
  cudaDataType type;
  int64_t leading;
  int64_t stride = 0;
  cublasOperation_t operation = CUBLAS_OP_N;

  // Undefined if cuBLAS would refuse it, or read outside a block.
  at::Tensor view(int64_t count, int64_t rows, int64_t cols) const {
    if (operation != CUBLAS_OP_N) std::swap(rows, cols);
    if (leading < rows || (type != CUDA_R_32F && type != CUDA_R_16BF)) return {};
    const at::Tensor all =
        at::from_blob(const_cast<void*>(data), {count, rows, cols}, {stride, 1, leading},
                      type == CUDA_R_32F ? at::kFloat : at::kBFloat16);
    if (!is_on_card(data, static_cast<int64_t>(all.storage().nbytes()))) return {};
    return operation != CUBLAS_OP_N ? all.mT() : all;
  }
};

struct Handle {
  cudaStream_t stream = nullptr;
};

cublasStatus_t multiply(cublasHandle_t handle, int count, int m, int n, int k, const void* alpha,
                        const Operand& a, const Operand& b, const void* beta, const Operand& c) {
  if (has_failed()) return CUBLAS_STATUS_EXECUTION_FAILED;
  note_kernel(reinterpret_cast<Handle*>(handle)->stream);
  const at::Tensor left = a.view(count, m, k);
  const at::Tensor right = b.view(count, k, n);
  const at::Tensor out = c.view(count, m, n);
  if (!left.defined() || !right.defined() || !out.defined()) return CUBLAS_STATUS_INVALID_VALUE;
  if (a.type != b.type || (c.type != a.type && c.type != CUDA_R_32F)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (is_dry(std::max({left.numel(), right.numel(), out.numel()}))) return CUBLAS_STATUS_SUCCESS;
  const Access access;
  const at::Tensor sum =
      left.to(at::kFloat).bmm(right.to(at::kFloat)).mul_(*static_cast<const float*>(alpha));
  if (const float kept = *static_cast<const float*>(beta); kept != 0) sum.add_(out, kept);
  out.copy_(sum);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-*): the names are NVIDIA's.
extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  *handle = reinterpret_cast<cublasHandle_t>(new Handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  reinterpret_cast<Handle*>(handle)->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t, void*, size_t) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) {
  return mode == CUBLAS_TF32_TENSOR_OP_MATH ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b,
                            int m, int n, int k, const void* alpha, const void* a,
                            cudaDataType a_type, int lda, const void* b, cudaDataType b_type,
                            int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t) {
  if (compute != CUBLAS_COMPUTE_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
  return multiply(handle, 1, m, n, k, alpha, {a, a_type, lda, 0, of_a}, {b, b_type, ldb, 0, of_b},
                  beta, {c, c_type, ldc});
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t of_a,
                                         cublasOperation_t of_b, int m, int n, int k,
                                         const float* alpha, const float* a, int lda,
                                         long long a_stride, const float* b, int ldb,
                                         long long b_stride, const float* beta, float* c, int ldc,
                                         long long c_stride, int count) {
  return multiply(handle, count, m, n, k, alpha, {a, CUDA_R_32F, lda, a_stride, of_a},
                  {b, CUDA_R_32F, ldb, b_stride, of_b}, beta, {c, CUDA_R_32F, ldc, c_stride});
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b,
                              int m, int n, int k, const float* alpha, const float* a, int lda,
                              const float* b, int ldb, const float* beta, float* c, int ldc) {
  return cublasSgemmStridedBatched(handle, of_a, of_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta,
                                   c, ldc, 0, 1);
}

cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t* mode) {
  *mode = CUBLAS_DEFAULT_MATH;
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-*)

}  // namespace fake_cuda
