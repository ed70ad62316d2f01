#pragma once

#include <ATen/Parallel.h>

#include "base/parallel.h"
#include "base/system.h"
#include "ops/kernel_choice.h"

namespace headrace {

// Sets up the threads and checks the kernels, and gives ATen its own threads back at the end.
class ComputeScope {
 public:
  explicit ComputeScope(std::optional<int> threads) {
    set_thread_count(threads.value_or(usable_cores()));
    // ATen has little to do here, and its idle threads would spin on the cores that ours need.
    at::set_num_threads(1);
    if (default_kernels().kernels == nullptr) at::set_num_threads(thread_count());
  }
  ~ComputeScope() { at::set_num_threads(aten_threads_); }
  ComputeScope(const ComputeScope&) = delete;
  ComputeScope& operator=(const ComputeScope&) = delete;

 private:
  int aten_threads_ = at::get_num_threads();
};

}  // namespace headrace
