// The only file that nvcc compiles. Tests compile table.h as C++, with another launch().

#include <cuda_runtime.h>

#include <string>

#include "base/error_types.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/layout.h"

namespace headrace::cuda {
namespace {

thread_local cudaStream_t current_stream = nullptr;

}  // namespace

template <class... Args>
void launch(void (*kernel)(Args...), int64_t blocks, const std::type_identity_t<Args>&... args) {
  if (blocks > kMaxBlocks) throw Error("a tensor is too large for one CUDA kernel");
  if (blocks == 0) return;
  void* arguments[] = {const_cast<Args*>(&args)...};
  const cudaError_t result = cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)),
                                              dim3(kThreads), arguments, 0, current_stream);
  if (result == cudaSuccess) return;
  throw DeviceError(std::string("CUDA error: ") + cudaGetErrorString(result));
}

void use_stream(void* stream) { current_stream = static_cast<cudaStream_t>(stream); }

}  // namespace headrace::cuda

#include "kernels/cuda/table.h"

const headrace::Kernels* headrace::cuda::built_kernels() { return &kKernels; }
