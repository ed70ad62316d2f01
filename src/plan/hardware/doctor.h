#pragma once

#include "device/device.h"
#include "io/json.h"

namespace headrace {

// Probes this machine afresh, which also renews the cached profile. Returns `devices`, `kernels`,
// the profile as `hardware`, and as `findings` what holds its rates back.
Json examine_machine(Device& device, const std::filesystem::path& scratch_folder);

}  // namespace headrace
