#include "base/error.h"
#include "base/region.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/scratch.h"

namespace headrace::cpu {

// One definition each in a build of table.cpp.
// NOLINTBEGIN(misc-use-internal-linkage)
namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_bf16 {
extern const Kernels kKernels;
}
// NOLINTEND(misc-use-internal-linkage)

#if defined(HEADRACE_BUILT_AVX512) || defined(HEADRACE_BUILT_AVX512_BF16)
namespace {

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

}  // namespace
#endif

float* thread_scratch() {
  // On a huge page, a packed block maps evenly onto the sets of the physically indexed L2.
  thread_local const Region region = map_host_memory(kThreadScratchBytes);
  return reinterpret_cast<float*>(region.get());
}

float* shared_scratch() {
  thread_local const Region region = map_host_memory(kSharedScratchBytes);
  return reinterpret_cast<float*>(region.get());
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> kernels;
#ifdef HEADRACE_BUILT_AVX512
  if (has_avx512()) kernels.push_back(&avx512::kKernels);
#endif
#ifdef HEADRACE_BUILT_AVX512_BF16
  if (has_avx512() && __builtin_cpu_supports("avx512bf16") &&
      __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi")) {
    // Intel's cores issue the bf16 dot product too rarely for it to beat two fp32 multiply-adds.
    kernels.insert(__builtin_cpu_is("amd") ? kernels.begin() : kernels.end(),
                   &avx512_bf16::kKernels);
  }
#endif
#ifdef HEADRACE_BUILT_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    kernels.push_back(&avx2::kKernels);
  }
#endif
#ifdef HEADRACE_BUILT_PORTABLE
  kernels.push_back(&portable::kKernels);
#endif
  if (kernels.empty()) {
    refuse("this build has no kernels for this CPU\n  Add portable to HEADRACE_INSTRUCTION_SETS.");
  }
  return kernels;
}

}  // namespace headrace::cpu
