#pragma once

#include <string>
#include <vector>

#include "ops/operation.h"
#include "ops/tensor.h"

namespace headrace {

// The defaults are those of the check at first use.
struct SelfCheck {
  uint64_t seed = 0;      // Decides sizes, options and values.
  int64_t max_size = 72;  // Of each extent, before it is rounded up to a `multiple`.
  int64_t multiple = 1;
};

struct KernelStatus {
  std::string operation;
  std::string status;    // "ok", "mismatch", "not built" or "unused".
  std::string mismatch;  // The first result that differs by more than rounding, or a failure.
};

const char* name_of(Operation operation);

// Runs an operation in both precisions on random input: as this thread would on `device`, and as
// its reference on the CPU.
KernelStatus check_operation(Operation operation, c10::Device device, const SelfCheck& check);

// The same for every operation, with one build of the CPU kernels.
std::vector<KernelStatus> check_kernels(const Kernels& kernels, const SelfCheck& check);

// The first mismatch of any of them, or an empty string.
std::string find_kernel_mismatch(const Kernels& kernels, const SelfCheck& check);

}  // namespace headrace
