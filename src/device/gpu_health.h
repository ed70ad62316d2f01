#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "device/nvml.h"

namespace headrace {

// XID events and ECC counts of the machine's NVIDIA GPUs, through the driver's NVML library. Where
// that is missing, there are no GPUs and nothing is ever reported. Not thread-safe.
class GpuHealth {
 public:
  struct Gpu {
    unsigned index = 0;
    std::string name;
    // Since the driver loaded, as of the last look. A card without ECC has none.
    int64_t corrected_errors = 0;
    int64_t uncorrected_errors = 0;
  };

  GpuHealth();
  ~GpuHealth();
  GpuHealth(const GpuHealth&) = delete;
  GpuHealth& operator=(const GpuHealth&) = delete;

  const std::vector<Gpu>& gpus() const { return gpus_; }

  // What has gone wrong since the last look, each with what to do about it. It does not wait.
  std::vector<std::string> new_faults();

 private:
  int64_t errors(size_t gpu, int kind, int64_t fallback) const;

  Nvml nvml_;
  void* events_ = nullptr;
  std::vector<void*> devices_;  // NVML's handles, in the order of the next.
  std::vector<Gpu> gpus_;
};

}  // namespace headrace
