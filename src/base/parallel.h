#pragma once

#include <cstdint>
#include <functional>

namespace headrace {

// The process has one pool of compute threads. The caller of parallel_for is one of them.
void set_thread_count(int threads);
int thread_count();

// While it lives, this thread's tasks run on `count` threads of someone else's, and not on the
// pool. `run` calls work(id) once for each of them, and returns when all have ended.
class BorrowedThreads {
 public:
  using Run = void (*)(int count, const std::function<void(int)>& work);

  BorrowedThreads(int count, Run run);
  ~BorrowedThreads();
  BorrowedThreads(const BorrowedThreads&) = delete;
  BorrowedThreads& operator=(const BorrowedThreads&) = delete;

  const int count;
  const Run run;

 private:
  const BorrowedThreads* outer_;
};

namespace detail {
using TaskFunction = void (*)(const void* closure, int64_t task);
void run_tasks(int64_t count, TaskFunction function, const void* closure);
}  // namespace detail

// Calls body(task) once for each task in [0, count), and returns when all have ended.
//
// Each thread starts on its own contiguous share, so neighbouring tasks find each other's data in
// cache, and then takes over what slower threads have left. Tasks run with subnormal numbers
// flushed to zero. `body` must not throw or call parallel_for. Concurrent callers take turns.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  detail::run_tasks(
      count, [](const void* closure, int64_t task) { (*static_cast<const Body*>(closure))(task); },
      &body);
}

// Calls body(begin, end) on consecutive ranges of `grain` items. The ranges do not depend on the
// number of threads, and so neither do sums that are formed range by range.
template <class Body>
void parallel_ranges(int64_t count, int64_t grain, const Body& body) {
  parallel_for((count + grain - 1) / grain, [&](int64_t task) {
    const int64_t begin = task * grain;
    body(begin, begin + grain < count ? begin + grain : count);
  });
}

}  // namespace headrace
