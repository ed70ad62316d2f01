#pragma once

#include "device/device.h"

namespace headrace {

// Opens "cpu", "simulated", or a device as torch names it, such as "cuda" or "xpu:1". Throws
// InputError, with the cause and the fix, if it cannot be used.
//
// "auto" is what the environment variable HEADRACE_DEVICE names. Without that it is the first
// NVIDIA card, or else the CPU, which has a warning if a card is there but cannot be used.
std::unique_ptr<Device> open_device(const std::string& name);

}  // namespace headrace
