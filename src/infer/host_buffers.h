#pragma once

#include "plan/serving/host_share.h"
#include "runtime/runtime.h"

namespace headrace {

// Host memory that the device can copy to and from, as a plan's HandOver sizes it. An action of the
// device fills a buffer, and the host waits for the device before it reads, or the reverse.
class HostBuffers {
 public:
  HostBuffers(const ServingPlan& plan, const Model& model, const Allocator& allocate)
      : sizes_(hand_over_of(plan, model)), hidden_(model.hidden), precision_(plan.precision) {
    if (sizes_.bytes() > 0) region_ = allocate(Side::kHost, sizes_.bytes(), "rows for the host");
  }

  Tensor routes(int64_t tokens, int64_t chosen) const {
    return view(0, tokens, 2 * chosen, DType::kF32);
  }
  Tensor rows(int64_t tokens) const { return view(sizes_.routes, tokens, hidden_, precision_); }
  Tensor results(int64_t items) const {
    return view(sizes_.routes + sizes_.rows, items, hidden_, DType::kF32);
  }

 private:
  Tensor view(int64_t first_word, int64_t rows, int64_t cols, DType dtype) const {
    return view_memory(region_.get() + first_word * 4, rows * cols, scalar_type(dtype), c10::kCPU)
        .view({rows, cols});
  }

  HandOver sizes_;
  int64_t hidden_;
  DType precision_;
  Region region_;
};

}  // namespace headrace
