#include "plan/training/traffic.h"

namespace headrace {
namespace {

Traffic of_parameters(const Model& model, const Layout& layout, std::span<const ParameterId> ids,
                      int64_t value_bytes) {
  const int32_t ranks = layout.shape.ranks.count;
  Traffic traffic;
  for (const ParameterId id : ids) {
    if (!layout.parameters[id].travels) continue;
    traffic.bytes += model.parameters[id].size() * value_bytes * (ranks - 1) / ranks;
    traffic.collectives += std::ssize(layout.shards_of(id));
  }
  return traffic;
}

}  // namespace

Traffic traffic_of(const Model& model, const Layout& layout, const Action& action, int64_t tokens) {
  const StageCall& call = layout.calls[action.subject];
  const Ranks& ranks = layout.shape.ranks;
  const int64_t value_bytes = size_of(layout.shape.format.precision);
  if (action.kind == Action::Kind::kGather) {
    return of_parameters(model, layout, call.parameters, value_bytes);
  }
  if (action.kind == Action::Kind::kReduce) return of_parameters(model, layout, call.reduced, 4);
  if (layout.is_head(call.stage) || call.stage < model.first_text_stage()) return {};
  const bool forward = action.kind != Action::Kind::kBackward;
  if (ranks.splits_experts &&
      (call.kind == Call::Kind::kRoute || call.kind == Call::Kind::kMerge)) {
    const bool spreads = forward == (call.kind == Call::Kind::kRoute);
    const int64_t token_bytes = model.hidden * (spreads ? value_bytes * (forward ? 1 : 2) : 4);
    return {tokens * (ranks.count - 1) * token_bytes, int64_t{2} * ranks.count};
  }
  const std::optional<CacheShape> heads = model.blocks[call.stage]->cache_shape();
  if (!heads || ranks.sequence == 1) return {};
  // Forward, q, k, v and the output are traded. Backward, those and their gradients.
  const int64_t passes = forward ? 1 : 2 + (layout.is_recomputed(call.stage) ? 1 : 0);
  const HeadShares shares(heads->heads, heads->kv_heads, ranks.sequence);
  const int64_t token_bytes = 2 * (heads->heads + shares.key_heads) * heads->head_dim * value_bytes;
  return {passes * tokens * token_bytes * (ranks.sequence - 1) / ranks.sequence, passes * 5};
}

}  // namespace headrace
