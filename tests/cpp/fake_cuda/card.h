#pragma once

#include <cstdint>
#include <map>
#include <set>

// A fake CUDA for a GPU, so that the CUDA path runs on a machine without one. It takes the place of
// the driver, the runtime and cuBLAS, underneath torch's real CUDA libraries. So ATen's own checks
// of types, shapes and devices run, as does its allocator. What ATen's kernels would have computed
// is computed on the CPU. It says nothing about speed, or about those kernels.
//
// Environment variables that start with FAKE_CUDA_ make it a different or a faulty card:
//   DRIVER, CAPABILITY   as 12040 and 75
//   START_ERROR          what starting the driver returns
//   MIB                  its memory
//   TAKEN_MIB            what another process takes, once something has been page-locked
//   LOCK_MIB             what is too much to page-lock in one call
//   FAIL_AFTER           copies on the download stream, after which every call fails
//   COPY_MICROSECONDS    for which a copy stream's event has not passed
//   DRY                  tensors of this many values are not computed, so any shape can be tried
namespace fake_cuda {

int64_t setting(const char* name, int64_t usual);
inline bool is_dry(int64_t values) { return values >= setting("DRY", INT64_MAX); }

// What has been asked of it. A stream is known by its handle.
struct Record {
  int64_t host_waits = 0;  // For a stream, for the card, or for an event of the default stream.
  int64_t locked_bytes = 0;
  int64_t pageable_copies = 0;  // Outside the default stream.
  std::set<const void*> computing, uploading, downloading, waiting;
};

// Not for while copies are under way.
Record& record();

// The card's memory cannot be read or written, except while one of these lives.
class Access {
 public:
  Access();
  ~Access();
  Access(const Access&) = delete;
  Access& operator=(const Access&) = delete;
};

bool is_on_card(const void* data, int64_t bytes = 1);
bool has_failed();

// Between the parts of the fake CUDA.
void lock_pages(const void* data, int64_t bytes);
// Locked pages then count as the card's own.
bool map_pages(const void* data);
bool unlock_pages(const void* data);
void note_kernel(const void* stream);
// The kernels that this thread has launched and that nobody has computed yet.
int64_t& owed_kernels();
void compute_for_this_thread();

}  // namespace fake_cuda
