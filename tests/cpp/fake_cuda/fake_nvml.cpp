// NVML for one card, with the signatures of nvml.h. It has had one uncorrected ECC error, and at
// the third look for events it falls off the bus with two more. It runs kernels a quarter of the
// time.

#include <cstdio>
#include <cstring>

namespace {

struct Event {
  void* device;
  unsigned long long type;
  unsigned long long data;
  unsigned gpu_instance;
  unsigned compute_instance;
};

constexpr int kNotFound = 6;
constexpr int kTimeout = 10;
constexpr unsigned long long kXidCriticalError = 8;

int card = 0;
int looks = 0;
unsigned long long registered = 0;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlEventSetFree(void* /*set*/) { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 1;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned /*index*/, void** device) {
  *device = &card;
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** device) {
  *device = &card;
  return std::strcmp(id, "0000:3B:00.0") == 0 ? 0 : kNotFound;
}

int nvmlDeviceGetUtilizationRates(void* /*device*/, unsigned* kernels_and_memory) {
  kernels_and_memory[0] = 25;
  kernels_and_memory[1] = 90;
  return 0;
}

int nvmlDeviceGetName(void* /*device*/, char* name, unsigned length) {
  return std::snprintf(name, length, "Fake Card") > 0 ? 0 : 1;
}

int nvmlDeviceGetTotalEccErrors(void* /*device*/, int kind, int /*counter*/,
                                unsigned long long* count) {
  const unsigned uncorrected = looks < 3 ? 1 : 3;
  *count = kind == 1 ? uncorrected : 0;
  return 0;
}

int nvmlEventSetCreate(void** set) {
  *set = &looks;
  return 0;
}

int nvmlDeviceRegisterEvents(void* /*device*/, unsigned long long types, void* /*set*/) {
  registered = types;
  return 0;
}

int nvmlEventSetWait_v2(void* /*set*/, Event* event, unsigned /*milliseconds*/) {
  if (++looks != 3 || (registered & kXidCriticalError) == 0) return kTimeout;
  *event = {&card, kXidCriticalError, 79, 0, 0};
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
