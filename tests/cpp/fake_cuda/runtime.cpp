// The CUDA runtime. Every stream runs at once.

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>

#include "fake_cuda/card.h"

namespace fake_cuda {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kPageBytes = 2 * kMiB;
constexpr int64_t kContextBytes = 500 * kMiB;
constexpr int64_t kAddressBytes = int64_t{1} << 40;

using Ranges = std::map<const char*, int64_t>;

// Huge pages keep each change of its protection quick.
char* reserve_addresses() {
  auto* start = static_cast<char*>(mmap(nullptr, kAddressBytes + kPageBytes, PROT_NONE,
                                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  start += -reinterpret_cast<uintptr_t>(start) % kPageBytes;
  madvise(start, kAddressBytes, MADV_HUGEPAGE);
  return start;
}

struct Card {
  std::recursive_mutex mutex;
  char* base = reserve_addresses();
  int64_t end = 0;  // Addresses are never used twice.
  int accesses = 0;
  int64_t downloads = 0;
  Ranges blocks;
  Ranges locked;
  Ranges mapped;
  Record record;
};

Card& card() {
  static auto* const one = new Card;
  return *one;
}

struct CardEvent {
  std::chrono::steady_clock::time_point time;
  cudaStream_t stream = nullptr;
  bool timed = false;
};

CardEvent& event_of(cudaEvent_t event) { return *reinterpret_cast<CardEvent*>(event); }

bool holds(const Ranges& ranges, const void* data, int64_t bytes) {
  const std::scoped_lock lock(card().mutex);
  const auto* start = static_cast<const char*>(data);
  const auto after = ranges.upper_bound(start);
  return after != ranges.begin() &&
         start + bytes <= std::prev(after)->first + std::prev(after)->second;
}

int64_t total_bytes() { return setting("MIB", 8192) * kMiB; }

int64_t free_bytes() {
  int64_t bytes = total_bytes() - kContextBytes;
  for (const auto& [data, size] : card().blocks) bytes -= size;
  return bytes - (card().record.locked_bytes > 0 ? setting("TAKEN_MIB", 0) * kMiB : 0);
}

cudaError_t state() { return has_failed() ? cudaErrorECCUncorrectable : cudaSuccess; }

template <class Change>
cudaError_t noting(const Change& change) {
  const std::scoped_lock lock(card().mutex);
  change(card().record);
  return state();
}

template <class Value>
cudaError_t answer(Value* out, const std::type_identity_t<Value>& value) {
  *out = value;
  return cudaSuccess;
}

}  // namespace

int64_t setting(const char* name, int64_t usual) {
  const char* text = std::getenv((std::string("FAKE_CUDA_") + name).c_str());
  return text != nullptr ? std::stoll(text) : usual;
}

Record& record() { return card().record; }

Access::Access() {
  const std::scoped_lock lock(card().mutex);
  if (card().accesses++ == 0) mprotect(card().base, kAddressBytes, PROT_READ | PROT_WRITE);
}

Access::~Access() {
  const std::scoped_lock lock(card().mutex);
  if (--card().accesses == 0) mprotect(card().base, kAddressBytes, PROT_NONE);
}

bool is_on_card(const void* data, int64_t bytes) {
  return holds(card().blocks, data, bytes) || holds(card().mapped, data, bytes);
}

bool has_failed() {
  const std::scoped_lock lock(card().mutex);
  return card().downloads > setting("FAIL_AFTER", INT64_MAX);
}

void lock_pages(const void* data, int64_t bytes) {
  const std::scoped_lock lock(card().mutex);
  card().locked[static_cast<const char*>(data)] = card().record.locked_bytes = bytes;
}

bool map_pages(const void* data) {
  const std::scoped_lock lock(card().mutex);
  const auto range = card().locked.find(static_cast<const char*>(data));
  return range != card().locked.end() && card().mapped.insert(*range).second;
}

bool unlock_pages(const void* data) {
  const std::scoped_lock lock(card().mutex);
  card().mapped.erase(static_cast<const char*>(data));
  return card().locked.erase(static_cast<const char*>(data)) == 1;
}

void note_kernel(const void* stream) {
  noting([&](Record& record) { record.computing.insert(stream); });
}

// NOLINTBEGIN(readability-*, bugprone-reserved-identifier): the names are NVIDIA's.
extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, setting("DRIVER", 13000)); }
cudaError_t cudaGetLastError() { return state(); }
cudaError_t cudaPeekAtLastError() { return state(); }

// An H100's.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {.name = "Stand-in",
                 .totalGlobalMem = static_cast<size_t>(total_bytes()),
                 .sharedMemPerBlock = 48 << 10,
                 .warpSize = 32,
                 .maxThreadsPerBlock = 1024,
                 .maxThreadsDim = {1024, 1024, 64},
                 .maxGridSize = {INT32_MAX, 65535, 65535},
                 .major = 9,
                 .multiProcessorCount = 132,
                 .maxThreadsPerMultiProcessor = 2048};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 227 << 10},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 << 10},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrMultiProcessorCount, 132}};
  return known.contains(attribute) ? answer(value, known.at(attribute)) : cudaErrorInvalidValue;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return noting([&](Record&) {
    *free = std::max<int64_t>(free_bytes(), 0);
    *total = total_bytes();
  });
}

cudaError_t cudaMalloc(void** data, size_t size) {
  const std::scoped_lock lock(card().mutex);
  const auto bytes = static_cast<int64_t>(size);
  if (bytes > free_bytes()) return cudaErrorMemoryAllocation;
  char* start = card().base + card().end;
  card().end += (bytes / kPageBytes + 2) * kPageBytes;
  card().blocks[start] = bytes;
  const Access access;
  // NaNs, as far as small tests reach.
  std::memset(start, 0xff, std::min(bytes, 8 * kMiB));
  return answer(data, start);
}

cudaError_t cudaFree(void* data) {
  const std::scoped_lock lock(card().mutex);
  const auto block = card().blocks.extract(static_cast<char*>(data));
  if (!block) return data == nullptr ? cudaSuccess : cudaErrorInvalidValue;
  madvise(data, block.mapped(), MADV_DONTNEED);
  return state();
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const auto bytes = static_cast<int64_t>(size);
  const bool up = kind == cudaMemcpyHostToDevice;
  const bool down = kind == cudaMemcpyDeviceToHost;
  if (is_on_card(to, bytes) == down || is_on_card(from, bytes) == up) return cudaErrorInvalidValue;
  // As CUDA does, it refuses a copy that runs past the end of a page-locked range.
  const void* host = up ? from : to;
  if (holds(card().locked, host, 1) && !holds(card().locked, host, bytes)) {
    return cudaErrorInvalidValue;
  }
  const cudaError_t result = noting([&](Record& record) {
    if (stream == nullptr) return;
    (up ? record.uploading : down ? record.downloading : record.computing).insert(stream);
    record.pageable_copies += holds(card().locked, host, bytes) ? 0 : 1;
    card().downloads += down ? 1 : 0;
  });
  if (result != cudaSuccess || (is_dry(bytes) && bytes > kMiB)) return result;
  const Access access;
  std::memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t size, cudaStream_t stream) {
  if (size > 0 && !is_on_card(data, static_cast<int64_t>(size))) return cudaErrorInvalidValue;
  note_kernel(stream);
  const Access access;
  if (!is_dry(static_cast<int64_t>(size))) std::memset(data, value, size);
  return state();
}

cudaError_t cudaHostAlloc(void** data, size_t size, unsigned) {
  return answer(data, std::malloc(size));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

// A stream that waits for the default one would undo all overlap.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  if (flags != cudaStreamNonBlocking) return cudaErrorInvalidValue;
  return answer(stream, reinterpret_cast<cudaStream_t>(new char));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
  return noting([](Record& record) { ++record.host_waits; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaDeviceSynchronize(); }

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event_of(event).stream == nullptr) return cudaDeviceSynchronize();
  const std::chrono::microseconds delay(setting("COPY_MICROSECONDS", 0));
  return std::chrono::steady_clock::now() < event_of(event).time + delay ? cudaErrorNotReady
                                                                         : state();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const bool timed = (flags & cudaEventDisableTiming) == 0;
  return answer(event, reinterpret_cast<cudaEvent_t>(new CardEvent{.timed = timed}));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return state();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event_of(event).time = std::chrono::steady_clock::now();
  event_of(event).stream = stream;
  return state();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!event_of(start).timed || !event_of(end).timed) return cudaErrorInvalidResourceHandle;
  const std::chrono::duration<float, std::milli> span = event_of(end).time - event_of(start).time;
  return answer(milliseconds, span.count());
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return noting([&](Record& record) {
    if (event_of(event).stream != stream) record.waiting.insert(stream);
  });
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

// ATen's sort asks these for the size of its grid.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return answer(attributes, {.maxThreadsPerBlock = 1024});
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 2);
}

// What nvcc turns <<<...>>> into.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  note_kernel(stream);
  ++owed_kernels();
  return 1;
}

}  // extern "C"
// NOLINTEND(readability-*, bugprone-reserved-identifier)

}  // namespace fake_cuda
