// The engine's CUDA kernels, compiled as C++. The threads of a block are coroutines that take
// turns, forwards or backwards, and each runs on until a barrier stops it. So a missing barrier
// gives a wrong result, and one that not every thread reaches is an error.

#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.

#include <ucontext.h>

#include <array>
#include <bit>
#include <csetjmp>
#include <cstring>
#include <functional>
#include <vector>

#include "base/error.h"
#include "fake_cuda/card.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/layout.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming,
// modernize-avoid-setjmp-longjmp)
#define __global__ inline
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(threads)

namespace headrace::cuda {
namespace {

struct Index {
  unsigned x = 0;
};

Index blockIdx;
Index threadIdx;
const void* queued_on = nullptr;

class Block {
 public:
  enum class State : uint8_t { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };

  static Block& instance() {
    static Block block;
    return block;
  }

  void run(const std::function<void()>& kernel, bool backwards) {
    kernel_ = &kernel;
    states_.fill(State::kReady);
    while (std::ranges::count(states_, State::kDone) < kThreads) {
      for (unsigned turn = 0; turn < kThreads; ++turn) {
        threadIdx.x = backwards ? kThreads - 1 - turn : turn;
        if (states_[threadIdx.x] == State::kReady) resume();
      }
      bool moved = release(states_, State::kAtBlockBarrier);
      for (size_t first = 0; first < kThreads; first += kLanes) {
        moved = release(std::span(states_).subspan(first, kLanes), State::kAtWarpBarrier) || moved;
      }
      HEADRACE_CHECK(moved || std::ranges::count(states_, State::kDone) == kThreads,
                     "not every thread reaches a barrier or a shuffle");
    }
  }

  void pause(State state) {
    states_[threadIdx.x] = state;
    if (_setjmp(threads_[threadIdx.x].place) == 0) _longjmp(scheduler_, 1);
  }

 private:
  struct Thread {
    std::vector<char> stack;
    std::jmp_buf place;
  };

  static bool release(std::span<State> states, State barrier) {
    if (std::ranges::count(states, barrier) < std::ssize(states)) return false;
    std::ranges::fill(states, State::kReady);
    return true;
  }

  static void serve() {
    while (true) {
      (*instance().kernel_)();
      instance().pause(State::kDone);
    }
  }

  [[gnu::noinline]] void resume() {
    if (_setjmp(scheduler_) != 0) return;
    Thread& thread = threads_[threadIdx.x];
    if (!thread.stack.empty()) _longjmp(thread.place, 1);
    thread.stack.resize(32768);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    makecontext(&start, serve, 0);
    setcontext(&start);
  }

  const std::function<void()>* kernel_ = nullptr;
  std::array<State, kThreads> states_{};
  std::array<Thread, kThreads> threads_;
  std::jmp_buf scheduler_;
};

void __syncthreads() { Block::instance().pause(Block::State::kAtBlockBarrier); }
void __syncwarp() { Block::instance().pause(Block::State::kAtWarpBarrier); }
void atomicAdd(float* sum, float value) { *sum += value; }
float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

template <class T>
T __shfl_xor_sync(unsigned /*mask*/, T value, int distance) {
  static std::array<T, kThreads> offered;
  offered[threadIdx.x] = value;
  __syncwarp();
  value = offered[threadIdx.x ^ distance];
  __syncwarp();
  return value;
}

float half_of_pair(uint32_t pair, unsigned half) {
  return __uint_as_float(pair >> (16 * half) << 16);
}

// The kernels' results are exact, so they need no rounding.
uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair = 0;
  for (unsigned half = 0; half < 2; ++half) {
    const float value = half_of_pair(a, half) * half_of_pair(b, half) + half_of_pair(c, half);
    pair |= __float_as_uint(value) >> 16 << (16 * half);
  }
  return pair;
}

uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  const uint64_t all = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (unsigned i = 0; i < 4; ++i) word |= (all >> (picks >> (4 * i) & 7) * 8 & 0xff) << (8 * i);
  return word;
}

// mma.m16n8k16, with the fragments that the PTX manual gives each lane.
void multiply_fragments(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&sums)[4]) {
  static float left[kWarps][16][16];
  static float right[kWarps][16][8];
  const unsigned warp = threadIdx.x / kLanes;
  const unsigned group = threadIdx.x % kLanes / 4;
  const unsigned place = threadIdx.x % 4 * 2;
  for (unsigned i = 0; i < 8; ++i) {
    left[warp][group + i / 2 % 2 * 8][place + i % 2 + i / 4 * 8] = half_of_pair(a[i / 2], i % 2);
    if (i < 4) right[warp][place + i % 2 + i / 2 * 8][group] = half_of_pair(b[i / 2], i % 2);
  }
  __syncwarp();
  for (unsigned i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) {
      sums[i] += left[warp][group + i / 2 * 8][k] * right[warp][k][place + i % 2];
    }
  }
  __syncwarp();
}

template <class... Args>
void launch(void (*kernel)(Args...), int64_t blocks, const std::type_identity_t<Args>&... args) {
  static int64_t launches = 0;
  fake_cuda::note_kernel(queued_on);
  if (fake_cuda::is_dry(blocks * kThreads)) return;
  const fake_cuda::Access access;
  const bool backwards = ++launches % 2 == 0;
  for (int64_t turn = 0; turn < blocks; ++turn) {
    blockIdx.x = backwards ? blocks - 1 - turn : turn;
    Block::instance().run([&] { kernel(args...); }, backwards);
  }
}

}  // namespace
}  // namespace headrace::cuda
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming,
// modernize-avoid-setjmp-longjmp)

#include "kernels/cuda/table.h"

const headrace::Kernels* headrace::cuda::built_kernels() { return &kKernels; }
void headrace::cuda::use_stream(void* stream) { queued_on = stream; }
