#pragma once

#include <bitset>

#include "ops/selfcheck/self_check.h"

namespace headrace {

// What one card runs. Each operation that is not tuned runs its reference there.
struct GpuKernels {
  Kernels own{.name = "cuda"};
  std::bitset<kOperationCount> tuned;
  std::vector<KernelStatus> statuses;  // By Operation.
};

// Whether tensors there can go to CUDA kernels. torch also calls AMD's cards "cuda".
bool is_nvidia(c10::Device device);

// Checks cuBLAS, flash attention and `own`, which may be null, against the references on the CPU.
// An operation is tuned if it passes every self-check.
GpuKernels choose_gpu_kernels(c10::Device device, const Kernels* own,
                              std::span<const SelfCheck> checks);

// The choice for this process, made at first use. HEADRACE_KERNELS=reference leaves none tuned, as
// does a device that is not NVIDIA's.
const GpuKernels& gpu_kernels(c10::Device device);

// Null if the operation is not tuned there. It aims the kernels at torch's current stream.
const Kernels* gpu_kernels_for(c10::Device device, Operation operation);

}  // namespace headrace
