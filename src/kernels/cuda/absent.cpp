// What a build without nvcc has in place of table.cu and torch_allocator.cpp.

#include "kernels/cuda/kernels.h"

namespace headrace::cuda {

const Kernels* built_kernels() { return nullptr; }
void use_stream(void* /*stream*/) {}
double limit_torch_allocator(int /*card*/, double /*share*/) { return 1; }

}  // namespace headrace::cuda
