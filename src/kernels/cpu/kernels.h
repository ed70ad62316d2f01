#pragma once

#include <vector>

#include "kernels/kernels.h"

// Each kernel is compiled once per instruction set, and runs on the process's thread pool. Results
// do not depend on the number of threads.
namespace headrace::cpu {

// What each thread of the pool, and the caller besides, hold for packed operands.
inline constexpr int64_t kThreadScratchBytes = int64_t{2} << 20;
inline constexpr int64_t kSharedScratchBytes = int64_t{2} << 20;

// The builds that this CPU can run, fastest first. Throws InputError if there is none.
std::vector<const Kernels*> supported_kernels();

}  // namespace headrace::cpu
