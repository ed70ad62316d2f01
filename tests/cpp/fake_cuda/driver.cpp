// The driver. It is compiled against cuda.h, which the engine does without.

#include <cuda.h>

#include <cstring>

#include "fake_cuda/card.h"

namespace fake_cuda {
namespace {

thread_local int pushed_contexts = 0;

template <class Value>
CUresult reply(Value* out, int64_t value) {
  *out = static_cast<Value>(value);
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-*): the names are NVIDIA's.
extern "C" {

CUresult cuInit(unsigned) {
  compute_for_this_thread();
  return static_cast<CUresult>(setting("START_ERROR", CUDA_SUCCESS));
}

CUresult cuDriverGetVersion(int* version) { return reply(version, setting("DRIVER", 13000)); }
CUresult cuDeviceGetCount(int* count) { return reply(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int index) { return reply(device, index); }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::strncpy(name, "Stand-in", size);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice) {
  std::strncpy(id, "0000:3B:00.0", size);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const int64_t capability = setting("CAPABILITY", 90);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) {
    return reply(value, capability / 10);
  }
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) {
    return reply(value, capability % 10);
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "an error";
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) { return reply(active, 1); }
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return reply(&pushed_contexts, pushed_contexts + 1); }
CUresult cuCtxPopCurrent(CUcontext*) { return reply(&pushed_contexts, pushed_contexts - 1); }

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&pushed_contexts);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* data, size_t bytes, unsigned flags) {
  if (pushed_contexts == 0) return CUDA_ERROR_INVALID_CONTEXT;
  if ((flags & ~CU_MEMHOSTREGISTER_DEVICEMAP) != CU_MEMHOSTREGISTER_PORTABLE || bytes == 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (static_cast<int64_t>(bytes >> 20) >= setting("LOCK_MIB", INT64_MAX)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  lock_pages(data, static_cast<int64_t>(bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned flags) {
  if (pushed_contexts == 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (flags != 0 || !map_pages(data)) return CUDA_ERROR_INVALID_VALUE;
  return reply(address, reinterpret_cast<intptr_t>(data));
}

CUresult cuMemHostUnregister(void* data) {
  return unlock_pages(data) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

}  // extern "C"
// NOLINTEND(readability-*)

}  // namespace fake_cuda
