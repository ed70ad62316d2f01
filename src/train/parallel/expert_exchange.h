#pragma once

#include "comm/group.h"
#include "models/core/stage.h"

namespace headrace {

// Where each rank computes only some experts, tokens travel instead of their weights. What passes
// between the calls of a mixture is then *pooled*: it has the rows of every rank's
// micro-batch, in the order of the ranks. The router and the merge work on this rank's rows alone.
class ExpertExchange {
 public:
  // `starts` holds each rank's first row, and then the number of rows. It must outlive this.
  ExpertExchange(const Group& group, std::span<const int64_t> starts)
      : group_(group), starts_(starts) {}

  // Absent if `pooled` is.
  Tensor own(const Tensor& pooled) const { return rows_of(group_.rank(), pooled); }

  // Around the router's call or the merge, which has these uses of the stage's edges. `rows` has
  // them whole.
  void before(std::span<const EdgeUse> uses, std::span<const Edge> edges,
              std::span<const Tensor> rows) const;
  void after(std::span<const EdgeUse> uses, std::span<const Edge> edges,
             std::span<const Tensor> rows) const;

 private:
  Tensor rows_of(int32_t rank, const Tensor& pooled) const {
    return pooled.defined() ? pooled.slice(0, starts_[rank], starts_[rank + 1]) : pooled;
  }

  const Group& group_;
  std::span<const int64_t> starts_;
};

}  // namespace headrace
