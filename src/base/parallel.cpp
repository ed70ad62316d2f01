#include "base/parallel.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/system.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace headrace {
namespace {

// Kernels follow each other within microseconds, and waking a sleeping thread takes tens of them.
constexpr std::chrono::microseconds kSpinTime{300};

// x86 cores take a microcode assist on subnormal numbers, which softmax tails are full of.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushToZero | kDenormalsAreZero); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  static constexpr unsigned kDenormalsAreZero = 0x0040;
  unsigned saved_ = _mm_getcsr();
#endif
};

// Giving way to other threads is a system call, which takes longer than many waits do.
void relax(int turn) {
#ifdef __x86_64__
  constexpr int kQuickTurns = 256;
  if (turn < kQuickTurns) {
    _mm_pause();
    return;
  }
#endif
  static_cast<void>(turn);
  std::this_thread::yield();
}

// The tasks of one call, in a contiguous share for each thread.
class Shares {
 public:
  explicit Shares(int threads) : shares_(threads) {}

  int size() const { return static_cast<int>(shares_.size()); }

  void deal(int64_t count, detail::TaskFunction function, const void* closure) {
    function_ = function;
    closure_ = closure;
    for (int id = 0; id < size(); ++id) {
      shares_[id].next = count * id / size();
      shares_[id].end = count * (id + 1) / size();
    }
  }

  void work(int id) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int offset = 0; offset < size(); ++offset) {
      Share& share = shares_[(id + offset) % size()];
      for (int64_t task = share.next++; task < share.end; task = share.next++) {
        function_(closure_, task);
      }
    }
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  std::vector<Share> shares_;
  detail::TaskFunction function_ = nullptr;
  const void* closure_ = nullptr;
};

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int id = 1; id < threads; ++id) workers_.emplace_back([this, id] { serve(id); });
  }
  ~Pool() {
    stopping_ = true;
    announce();
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  int size() const { return shares_.size(); }

  // Never waits for a worker that has not joined in, so a descheduled thread delays nothing.
  void run(int64_t count, detail::TaskFunction function, const void* closure) {
    shares_.deal(count, function, closure);
    if (count > 1) {
      open_ = true;
      announce();
    }
    shares_.work(0);
    open_ = false;
    for (int turn = 0; inside_ != 0; ++turn) relax(turn);
  }

 private:
  void announce() {
    ++generation_;
    generation_.notify_all();
  }

  void serve(int id) {
    for (uint32_t seen = 0; !stopping_;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (int turn = 0; generation_ == seen && std::chrono::steady_clock::now() < deadline;
           ++turn) {
        relax(turn);
      }
      generation_.wait(seen);
      seen = generation_;
      ++inside_;
      if (open_) shares_.work(id);
      --inside_;
    }
  }

  Shares shares_;
  std::atomic<uint32_t> generation_{0};
  std::atomic<int> inside_{0};
  std::atomic<bool> open_{false};
  std::atomic<bool> stopping_{false};
  std::vector<std::jthread> workers_;
};

thread_local const BorrowedThreads* borrowed = nullptr;

std::mutex pool_mutex;
// Never destroyed at exit, when another thread may still be computing.
Pool* pool = nullptr;

Pool& locked_pool(int threads = 0) {
  // A forked child has none of the workers, so it starts a pool of its own.
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { pool_mutex.lock(); }, [] { pool_mutex.unlock(); },
                     [] {
                       pool = nullptr;
                       pool_mutex.unlock();
                     });
  if (pool == nullptr || (threads != 0 && threads != pool->size())) {
    delete std::exchange(pool, new Pool(threads != 0 ? threads : usable_cores()));
  }
  return *pool;
}

}  // namespace

void set_thread_count(int threads) {
  HEADRACE_CHECK(threads >= 1, "set_thread_count: expected at least 1, got {}", threads);
  const std::scoped_lock lock(pool_mutex);
  locked_pool(threads);
}

BorrowedThreads::BorrowedThreads(int count, Run run)
    : count(count), run(run), outer_(std::exchange(borrowed, this)) {}

BorrowedThreads::~BorrowedThreads() { borrowed = outer_; }

int thread_count() {
  if (borrowed != nullptr) return borrowed->count;
  const std::scoped_lock lock(pool_mutex);
  return locked_pool().size();
}

void detail::run_tasks(int64_t count, TaskFunction function, const void* closure) {
  if (borrowed != nullptr) {
    Shares shares(count > 1 ? borrowed->count : 1);
    shares.deal(count, function, closure);
    const auto work = [&shares](int id) { shares.work(id); };
    shares.size() > 1 ? borrowed->run(shares.size(), work) : work(0);
    return;
  }
  const std::scoped_lock lock(pool_mutex);
  locked_pool().run(count, function, closure);
}

}  // namespace headrace
