#include "io/disk_backend.h"

#include <liburing.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/sizes.h"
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

// Each call starts when a disk of that rate would have ended it.
class PacedBackend final : public DiskBackend {
 public:
  PacedBackend(std::unique_ptr<DiskBackend> paced, int64_t bytes_per_second)
      : paced_(std::move(paced)), bytes_per_second_(static_cast<double>(bytes_per_second)) {}

  void start(DiskCall call) override {
    pacer_.post([this, asked = Clock::now(), call = std::move(call)] {
      const std::chrono::duration<double> taken(static_cast<double>(call.bytes) /
                                                bytes_per_second_);
      free_at_ = std::max(free_at_, asked) + std::chrono::ceil<Clock::duration>(taken);
      std::this_thread::sleep_until(free_at_);
      paced_->start(call);
    });
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::unique_ptr<DiskBackend> paced_;
  double bytes_per_second_;
  Clock::time_point free_at_;
  Workers pacer_{1};
};

// Small reads need a deep queue, and leave no time for a system call and a wake-up each. So their
// caller fills a ring of their own, and empties it, many at a time.
class DeepRing {
 public:
  DeepRing() : works_(io_uring_queue_init(kDepth, &ring_, 0) == 0) {}
  ~DeepRing() {
    if (works_) io_uring_queue_exit(&ring_);
  }
  DeepRing(const DeepRing&) = delete;
  DeepRing& operator=(const DeepRing&) = delete;

  bool works() const { return works_; }

  void run_all(int descriptor, bool write, std::span<DiskExtent> extents,
               const ExtentHandler& on_end) {
    std::vector<DiskExtent*> arrived;
    arrived.reserve(kDepth);
    const auto hand_over = [&] {
      for (const DiskExtent* extent : arrived) on_end(*extent);
      arrived.clear();
    };
    for (size_t started = 0, ended = 0; ended < extents.size();) {
      for (; started < std::min(extents.size(), ended + kDepth); ++started) {
        DiskExtent& extent = extents[started];
        io_uring_sqe* entry = io_uring_get_sqe(&ring_);
        io_uring_prep_rw(write ? IORING_OP_WRITE : IORING_OP_READ, entry, descriptor, extent.data,
                         extent.bytes, extent.offset);
        io_uring_sqe_set_data(entry, &extent);
      }
      // The drive's queue is filled again first.
      io_uring_submit(&ring_);
      hand_over();
      // After a signal or a passing shortage, the next turn submits what is left.
      io_uring_submit_and_wait(&ring_, std::min(started - ended, kDepth / 8));
      for (io_uring_cqe* entry = nullptr; io_uring_peek_cqe(&ring_, &entry) == 0; ++ended) {
        arrived.push_back(static_cast<DiskExtent*>(io_uring_cqe_get_data(entry)));
        arrived.back()->result = entry->res;
        io_uring_cqe_seen(&ring_, entry);
      }
    }
    hand_over();
  }

 private:
  static constexpr size_t kDepth = 256;

  io_uring ring_{};
  bool works_;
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

  void run_all(int descriptor, bool write, std::span<DiskExtent> extents,
               const ExtentHandler& on_end) override {
    const std::scoped_lock lock(deep_mutex_);
    if (!deep_) deep_ = std::make_unique<DeepRing>();
    if (!deep_->works() && !threads_) threads_ = make_thread_backend();
    threads_ ? threads_->run_all(descriptor, write, extents, on_end)
             : deep_->run_all(descriptor, write, extents, on_end);
  }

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
  std::mutex deep_mutex_;
  std::unique_ptr<DeepRing> deep_;
  std::unique_ptr<DiskBackend> threads_;  // Older kernels count a ring as locked memory.
};

}  // namespace

void DiskBackend::run_all(int descriptor, bool write, std::span<DiskExtent> extents,
                          const ExtentHandler& on_end) {
  std::mutex mutex;
  std::condition_variable all_ended;
  size_t open = extents.size();
  for (DiskExtent& extent : extents) {
    start({descriptor, write, extent.offset, extent.data, extent.bytes, [&](int64_t result) {
             extent.result = result;
             const std::scoped_lock lock(mutex);
             if (--open == 0) all_ended.notify_one();
           }});
  }
  std::unique_lock lock(mutex);
  all_ended.wait(lock, [&] { return open == 0; });
  for (const DiskExtent& extent : extents) on_end(extent);
}

std::unique_ptr<DiskBackend> make_uring_backend() {
  auto backend = std::make_unique<UringBackend>();
  return backend->works() ? std::move(backend) : nullptr;
}

std::unique_ptr<DiskBackend> make_thread_backend() { return std::make_unique<ThreadBackend>(); }

std::unique_ptr<DiskBackend> make_paced_backend(std::unique_ptr<DiskBackend> paced,
                                                int64_t bytes_per_second) {
  return std::make_unique<PacedBackend>(std::move(paced), bytes_per_second);
}

std::unique_ptr<DiskBackend> make_disk_backend() {
  std::unique_ptr<DiskBackend> backend = make_uring_backend();
  if (!backend) backend = make_thread_backend();
  const char* rate = std::getenv("HEADRACE_DISK_RATE");  // NOLINT(concurrency-mt-unsafe)
  if (rate == nullptr || *rate == '\0') return backend;
  try {
    return make_paced_backend(std::move(backend), std::max<int64_t>(parse_size(rate), 1));
  } catch (const InputError& error) {
    refuse("HEADRACE_DISK_RATE: {}", error.what());
  }
}

}  // namespace headrace
