#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace headrace {

// One read or write system call.
struct DiskCall {
  int descriptor = -1;
  bool write = false;
  int64_t offset = 0;
  std::byte* data = nullptr;
  int64_t bytes = 0;
  // Gets the bytes moved or a negated errno, under the rules of a Completion.
  std::function<void(int64_t result)> done;
};

// The disk queue's only way to the operating system, so tests can put faults here. Thread-safe.
// No call may be in flight at destruction.
class DiskBackend {
 public:
  static constexpr int kMaxInFlight = 16;

  virtual ~DiskBackend() = default;
  virtual void start(DiskCall call) = 0;
};

// Null where the kernel or a container refuses io_uring.
std::unique_ptr<DiskBackend> make_uring_backend();
// pread and pwrite on a pool of threads.
std::unique_ptr<DiskBackend> make_thread_backend();
// The first of the two that works.
std::unique_ptr<DiskBackend> make_disk_backend();

}  // namespace headrace
