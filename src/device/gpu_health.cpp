#include "device/gpu_health.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

namespace headrace {
namespace {

// The few constants and types of nvml.h that are needed, as no toolkit need be installed.
constexpr int kCorrected = 0;
constexpr int kUncorrected = 1;
constexpr int kSinceDriverLoad = 0;
constexpr uint64_t kXidEvents = 8;

struct EventData {
  void* device = nullptr;
  uint64_t type = 0;
  uint64_t xid = 0;
  unsigned gpu_instance = 0;
  unsigned compute_instance = 0;
};

const char* meaning_of(uint64_t xid) {
  switch (xid) {
    case 13:
    case 31:
    case 43:
      return "a fault in a program on it. Restart the job";
    case 94:
      return "a memory error that was contained. Restart the job";
    case 48:
    case 95:
      return "a memory error that ECC could not mend. Reset the GPU";
    case 119:
    case 120:
      return "its firmware does not answer. Reset the GPU";
    case 145:
    case 149:
      return "an NVLink fault. Reset the GPU";
    case 79:
      return "it has fallen off the bus. Reboot, and check its power and cooling";
    default:
      return "see NVIDIA's catalogue of XIDs";
  }
}

}  // namespace

GpuHealth::GpuHealth() {
  unsigned count = 0;
  if (!nvml_.call("nvmlDeviceGetCount_v2", &count)) return;
  nvml_.call("nvmlEventSetCreate", &events_);
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    if (!nvml_.call("nvmlDeviceGetHandleByIndex_v2", index, &device)) continue;
    std::array<char, 96> name{};
    nvml_.call("nvmlDeviceGetName", device, name.data(), static_cast<unsigned>(name.size()));
    if (events_ != nullptr) nvml_.call("nvmlDeviceRegisterEvents", device, kXidEvents, events_);
    devices_.push_back(device);
    gpus_.push_back({index, name.data(), errors(gpus_.size(), kCorrected, 0),
                     errors(gpus_.size(), kUncorrected, 0)});
  }
}

GpuHealth::~GpuHealth() {
  if (events_ != nullptr) nvml_.call("nvmlEventSetFree", events_);
}

int64_t GpuHealth::errors(size_t gpu, int kind, int64_t fallback) const {
  uint64_t count = 0;
  return nvml_.call("nvmlDeviceGetTotalEccErrors", devices_[gpu], kind, kSinceDriverLoad, &count)
             ? static_cast<int64_t>(count)
             : fallback;
}

std::vector<std::string> GpuHealth::new_faults() {
  constexpr size_t kMostEvents = 16;
  std::vector<std::string> faults;
  for (EventData event; events_ != nullptr && faults.size() < kMostEvents &&
                        nvml_.call("nvmlEventSetWait_v2", events_, &event, 0U);) {
    const auto at = std::ranges::find(devices_, event.device) - devices_.begin();
    faults.push_back(fmt::format("GPU {} reported XID {}: {}",
                                 at < std::ssize(gpus_) ? std::to_string(gpus_[at].index) : "?",
                                 event.xid, meaning_of(event.xid)));
  }
  for (size_t i = 0; i < gpus_.size(); ++i) {
    const auto count = [&](int kind, int64_t& known, const char* text) {
      const int64_t before = std::exchange(known, errors(i, kind, known));
      if (known <= before) return;
      faults.push_back(fmt::format("GPU {} had {} new {}", gpus_[i].index, known - before, text));
    };
    count(kUncorrected, gpus_[i].uncorrected_errors,
          "uncorrected ECC errors: its results cannot be trusted. Reset the GPU");
    count(kCorrected, gpus_[i].corrected_errors,
          "corrected ECC errors: harmless, but its memory may be failing");
  }
  return faults;
}

}  // namespace headrace
