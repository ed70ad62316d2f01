#pragma once

#include <functional>

#include "plan/hardware/probe.h"

namespace headrace {

struct ProfileRequest {
  std::filesystem::path scratch_folder;  // It exists.
  std::vector<DType> precisions;
  ProbeSize size = ProbeSize::kLarge;
  bool afresh = false;
  std::function<void()> before_probe = nullptr;
};

// This machine's sizes, with the default rates. Nothing is probed.
Hardware describe_machine(const Device& device, const std::filesystem::path& scratch_folder);

// Puts this machine's rates into `hardware`. Each is probed once for a processor, its kernels and
// its threads, or for a disk, and is then read from the user's cache folder. A cache that cannot be
// read or written only costs the time to probe.
void profile_machine(Device& device, const ProfileRequest& request, Hardware& hardware);

}  // namespace headrace
