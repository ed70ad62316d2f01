#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <thread>

#include "device/nvml.h"

namespace headrace {

// Adds up the time in which a card runs any kernel, of any process. Events around a task also count
// the gaps between its kernels, so only this shows a card that the host cannot feed. The driver
// samples over up to a second, so it suits spans of several.
class KernelMeter {
 public:
  explicit KernelMeter(const std::string& pci_bus_id);

  // Since the last call. Nothing if the driver does not tell, as under MIG.
  std::optional<double> take_seconds();

 private:
  std::optional<double> utilization() const;
  void sample(const std::stop_token& stop);

  Nvml nvml_;
  void* card_ = nullptr;
  std::atomic<double> seconds_ = 0;
  std::jthread sampler_;
};

}  // namespace headrace
