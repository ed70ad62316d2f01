#pragma once

#include "device/device.h"
#include "plan/hardware/hardware.h"

// Each probe times the engine's own code for seconds at most, on the thread pool and with
// the kernels in use.
namespace headrace {

// A small probe fits beside the smallest run, but stays in the caches more than real work does.
enum class ProbeSize : uint8_t { kSmall, kLarge };

inline constexpr int64_t kLargeProbeBytes = 64 * kMiB;
inline constexpr int64_t kLargeGpuProbeBytes = 4 * kGiB;

Rates probe_rates(Device& device, DType precision, ProbeSize size);
// FLOP/s of the multiply-adds that products are made of, with nothing else running.
double probe_peak_flops(DType precision);
double probe_host_bytes_per_second(ProbeSize size);
// The slower direction. Throws InputError if memory cannot be page-locked.
Hardware::Link probe_link(Device& device);
// Writes at most 1 GiB, and a quarter of what is free. Throws Error if the disk fails.
Hardware::Disk probe_disk(const std::filesystem::path& folder);

}  // namespace headrace
