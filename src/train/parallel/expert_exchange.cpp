#include "train/parallel/expert_exchange.h"

namespace headrace {

void ExpertExchange::before(std::span<const EdgeUse> uses, std::span<const Edge> edges,
                            std::span<const Tensor> rows) const {
  Transfers transfers;
  for (const auto [edge, access, is_optional] : uses) {
    if (edge < 0 || edges[edge].pooling != Edge::Pooling::kSummed) continue;
    if (access == Access::kWrite) rows[edge].zero_();
    for (int32_t rank = 0; access != Access::kWrite && rank < group_.size(); ++rank) {
      group_.reduce(rows_of(rank, rows[edge]), rank, transfers);
    }
  }
  transfers.wait();
}

void ExpertExchange::after(std::span<const EdgeUse> uses, std::span<const Edge> edges,
                           std::span<const Tensor> rows) const {
  Transfers transfers;
  for (const auto [edge, access, is_optional] : uses) {
    if (edge < 0 || edges[edge].pooling != Edge::Pooling::kSpread || access != Access::kWrite) {
      continue;
    }
    for (int32_t rank = 0; rank < group_.size(); ++rank) {
      group_.broadcast(rows_of(rank, rows[edge]), rank, transfers);
    }
  }
  transfers.wait();
}

}  // namespace headrace
