#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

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

// One of many small calls on a file.
struct DiskExtent {
  int64_t offset = 0;
  std::byte* data = nullptr;
  int64_t bytes = 0;
  int64_t needed_bytes = 0;  // The rest only fills a sector, and may lie past the file's end.
  int64_t result = 0;        // The bytes moved, or a negated errno.
  size_t number = 0;         // The caller's own.
};

// Runs on the thread that waits for the calls, while others are in flight. It must not throw.
using ExtentHandler = std::function<void(const DiskExtent&)>;

// The disk queue's only way to the operating system, so tests can put faults here. Thread-safe.
// No call may be in flight at destruction.
class DiskBackend {
 public:
  static constexpr int kMaxInFlight = 16;

  virtual ~DiskBackend() = default;
  virtual void start(DiskCall call) = 0;
  // Sets each one's result and hands it to `on_end`, and returns when all have ended. It keeps as
  // many in flight as it can, beside those from start().
  virtual void run_all(int descriptor, bool write, std::span<DiskExtent> extents,
                       const ExtentHandler& on_end);
};

using DiskFactory = std::function<std::unique_ptr<DiskBackend>()>;

// Null where the kernel or a container refuses io_uring.
std::unique_ptr<DiskBackend> make_uring_backend();
// pread and pwrite on a pool of threads.
std::unique_ptr<DiskBackend> make_thread_backend();
// It moves no more than so many bytes a second.
std::unique_ptr<DiskBackend> make_paced_backend(std::unique_ptr<DiskBackend> paced,
                                                int64_t bytes_per_second);
// The first of the two that works, paced if HEADRACE_DISK_RATE is set.
std::unique_ptr<DiskBackend> make_disk_backend();

}  // namespace headrace
