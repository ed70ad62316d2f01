#include <c10/cuda/CUDACachingAllocator.h>

#include "kernels/cuda/kernels.h"

namespace headrace::cuda {

// Only virtual functions are called, so torch's CUDA libraries are not needed before a card is.
double limit_torch_allocator(int card, double share) {
  auto* allocator = static_cast<c10::cuda::CUDACachingAllocator::CUDAAllocator*>(
      c10::getDeviceAllocator(c10::kCUDA));
  const auto index = static_cast<c10::DeviceIndex>(card);
  const double before = allocator->getMemoryFraction(index);
  allocator->setMemoryFraction(share, index);
  return before;
}

}  // namespace headrace::cuda
