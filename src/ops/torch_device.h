#pragma once

#include "device/device.h"

namespace headrace {

// An accelerator that torch has loaded, through c10's generic streams, events and allocator.
// Compute goes to the stream that is current, so tensors made on this thread are in order with it.
// Its kernels are checked here. Throws Error if it does not start.
std::unique_ptr<Device> make_torch_device(c10::Device where, std::string model);

}  // namespace headrace
