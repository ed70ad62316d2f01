#pragma once

#include "kernels/kernels.h"

// The engine's own CUDA kernels, and the one other thing that takes a toolkit to compile. Products
// and attention of many rows are not among them: those go to cuBLAS and flash attention.
namespace headrace::cuda {

// Null in a build without nvcc. A call queues its kernels for the thread's current card, and
// throws Error if they cannot be launched.
const Kernels* built_kernels();

// The cudaStream_t on which this thread's later calls are queued.
void use_stream(void* stream);

// Sets the share of a card's memory past which torch's allocator refuses, and returns the one
// before. A build without nvcc cannot.
double limit_torch_allocator(int card, double share);

}  // namespace headrace::cuda
