#pragma once

#include <cstdint>
#include <string>

#include "kernels/cpu/kernels.h"

namespace headrace {

struct KernelTrial {
  uint64_t seed = 0;     // Decides sizes, options and values.
  int64_t max_size = 0;  // Of each extent.
};

// Runs every operation in both precisions, with `kernels` and with its reference, on random input.
// Describes the first result that differs by more than rounding, or returns an empty string.
std::string find_kernel_mismatch(const cpu::Kernels& kernels, const KernelTrial& trial);

}  // namespace headrace
