#include "train/parallel/expert_exchange.h"

namespace headrace {
namespace {

// The backward pass takes the calls in reverse.
bool comes_first(ExpertCall::Kind kind, bool forward) {
  return forward == (kind == ExpertCall::Kind::kRoute);
}

}  // namespace

void ExpertExchange::before(ExpertCall::Kind kind, bool forward, const Routed& pooled) const {
  Transfers transfers;
  for (const Tensor& sums : {pooled.sum, pooled.d_gates}) {
    if (!sums.defined()) continue;
    if (comes_first(kind, forward)) {
      sums.zero_();
      continue;
    }
    for (int32_t rank = 0; rank < group_.size(); ++rank) {
      group_.reduce(rows_of(rank, sums), rank, transfers);
    }
  }
  transfers.wait();
}

void ExpertExchange::after(ExpertCall::Kind kind, bool forward, const Routed& pooled) const {
  if (!comes_first(kind, forward)) return;
  Transfers transfers;
  for (const Tensor& rows : {pooled.normed, forward ? pooled.routes : pooled.d_output}) {
    for (int32_t rank = 0; rank < group_.size(); ++rank) {
      group_.broadcast(rows_of(rank, rows), rank, transfers);
    }
  }
  transfers.wait();
}

}  // namespace headrace
