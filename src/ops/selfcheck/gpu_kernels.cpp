#include "ops/selfcheck/gpu_kernels.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <mutex>

#include "kernels/cuda/kernels.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

// Sizes that take the wide accesses and flash attention, and sizes that take neither. The first
// seed gives attention a window, shared keys and several sequences.
constexpr std::array kFirstChecks = {SelfCheck{.seed = 27, .max_size = 320, .multiple = 8},
                                     SelfCheck{}};

thread_local const GpuKernels* kernels_under_check = nullptr;

bool is_from_a_library(Operation operation) { return operation <= Operation::kAttention; }

GpuKernels untuned(const char* reason) {
  GpuKernels kernels;
  for (size_t index = 0; index < kOperationCount; ++index) {
    kernels.statuses.push_back({name_of(static_cast<Operation>(index)), reason});
  }
  return kernels;
}

}  // namespace

bool is_nvidia(c10::Device device) { return device.is_cuda() && !at::Context::hasROCM(); }

GpuKernels choose_gpu_kernels(c10::Device device, const Kernels* own,
                              std::span<const SelfCheck> checks) {
  const c10::DeviceGuard on_card(device);
  GpuKernels kernels = untuned("not built");
  if (own != nullptr) kernels.own = *own;
  kernels_under_check = &kernels;
  const auto end_checks = c10::make_scope_exit([] { kernels_under_check = nullptr; });
  for (size_t index = 0; index < kOperationCount; ++index) {
    const auto operation = static_cast<Operation>(index);
    if (own == nullptr && !is_from_a_library(operation)) continue;
    kernels.tuned[index] = true;
    for (const SelfCheck& check : checks) {
      kernels.statuses[index] = check_operation(operation, device, check);
      kernels.tuned[index] = kernels.statuses[index].mismatch.empty();
      if (!kernels.tuned[index]) break;
    }
  }
  return kernels;
}

const GpuKernels& gpu_kernels(c10::Device device) {
  static std::mutex mutex;
  static std::map<std::string, GpuKernels> by_device;
  const std::scoped_lock lock(mutex);
  const std::string name = device.str();
  if (const auto known = by_device.find(name); known != by_device.end()) return known->second;
  if (!is_nvidia(device)) return by_device[name] = untuned("not built");
  if (references_are_asked_for()) return by_device[name] = untuned("unused");
  return by_device[name] = choose_gpu_kernels(device, cuda::built_kernels(), kFirstChecks);
}

const Kernels* gpu_kernels_for(c10::Device device, Operation operation) {
  const GpuKernels& kernels =
      kernels_under_check != nullptr ? *kernels_under_check : gpu_kernels(device);
  if (!kernels.tuned[static_cast<size_t>(operation)]) return nullptr;
  cuda::use_stream(c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle());
  return &kernels.own;
}

}  // namespace headrace
