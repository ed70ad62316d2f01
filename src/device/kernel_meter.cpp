#include "device/kernel_meter.h"

#include "base/system.h"

namespace headrace {

KernelMeter::KernelMeter(const std::string& pci_bus_id) {
  if (nvml_.call("nvmlDeviceGetHandleByPciBusId_v2", pci_bus_id.c_str(), &card_) && utilization()) {
    sampler_ = std::jthread([this](const std::stop_token& stop) { sample(stop); });
  }
}

std::optional<double> KernelMeter::take_seconds() {
  if (!sampler_.joinable()) return std::nullopt;
  return seconds_.exchange(0);
}

std::optional<double> KernelMeter::utilization() const {
  struct Percentages {
    unsigned kernels = 0;
    unsigned memory = 0;
  } percentages;
  if (!nvml_.call("nvmlDeviceGetUtilizationRates", card_, &percentages)) return std::nullopt;
  return percentages.kernels / 100.0;
}

void KernelMeter::sample(const std::stop_token& stop) {
  for (double before = now_seconds(); !stop.stop_requested();) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const double now = now_seconds();
    seconds_ += utilization().value_or(0) * (now - before);
    before = now;
  }
}

}  // namespace headrace
