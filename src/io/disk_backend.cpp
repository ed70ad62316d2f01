#include "io/disk_backend.h"

#include <liburing.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <thread>

#include "base/worker.h"

namespace headrace {
namespace {

class ThreadBackend final : public DiskBackend {
 public:
  void start(DiskCall call) override {
    workers_.post([call = std::move(call)] {
      const int64_t moved = call.write ? pwrite(call.descriptor, call.data, call.bytes, call.offset)
                                       : pread(call.descriptor, call.data, call.bytes, call.offset);
      call.done(moved < 0 ? -errno : moved);
    });
  }

 private:
  Workers workers_{kMaxInFlight / 2};
};

class UringBackend final : public DiskBackend {
 public:
  UringBackend() {
    if (io_uring_queue_init(2 * kMaxInFlight, &ring_, 0) != 0) return;
    // Plain reads and writes came with Linux 5.6, as did this feature bit.
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0) {
      io_uring_queue_exit(&ring_);
      return;
    }
    reaper_ = std::thread([this] { reap(); });
  }

  ~UringBackend() override {
    if (!works()) return;
    submit(nullptr);
    reaper_.join();
    io_uring_queue_exit(&ring_);
  }

  bool works() const { return reaper_.joinable(); }

  void start(DiskCall call) override { submit(std::make_unique<DiskCall>(std::move(call))); }

 private:
  // The ring owns the call until it completes. A null call stops the reaper.
  void submit(std::unique_ptr<DiskCall> call) {
    const std::scoped_lock lock(mutex_);
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    if (call) {
      io_uring_prep_rw(call->write ? IORING_OP_WRITE : IORING_OP_READ, entry, call->descriptor,
                       call->data, call->bytes, call->offset);
    } else {
      io_uring_prep_nop(entry);
    }
    io_uring_sqe_set_data(entry, call.release());
    // With a valid ring that is never full, only a passing shortage of kernel memory fails.
    while (io_uring_submit(&ring_) < 0) std::this_thread::yield();
  }

  void reap() {
    while (true) {
      io_uring_cqe* entry = nullptr;
      if (io_uring_wait_cqe(&ring_, &entry) != 0) continue;
      // The lock also orders this thread after the submitter, in a way that sanitizers can see.
      std::unique_lock lock(mutex_);
      const std::unique_ptr<DiskCall> call(static_cast<DiskCall*>(io_uring_cqe_get_data(entry)));
      const int64_t result = entry->res;
      io_uring_cqe_seen(&ring_, entry);
      lock.unlock();
      if (!call) return;
      call->done(result);
    }
  }

  io_uring ring_{};
  std::mutex mutex_;
  std::thread reaper_;
};

}  // namespace

std::unique_ptr<DiskBackend> make_uring_backend() {
  auto backend = std::make_unique<UringBackend>();
  return backend->works() ? std::move(backend) : nullptr;
}

std::unique_ptr<DiskBackend> make_thread_backend() { return std::make_unique<ThreadBackend>(); }

std::unique_ptr<DiskBackend> make_disk_backend() {
  std::unique_ptr<DiskBackend> backend = make_uring_backend();
  return backend ? std::move(backend) : make_thread_backend();
}

}  // namespace headrace
