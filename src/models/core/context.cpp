#include "models/core/context.h"

#include <numeric>

#include "base/error.h"
#include "ops/attention/rope.h"

namespace headrace {

std::vector<int64_t> restarting_positions(const std::vector<int64_t>& starts) {
  std::vector<int64_t> positions(starts.back());
  for (size_t i = 1; i < starts.size(); ++i) {
    std::iota(positions.begin() + starts[i - 1], positions.begin() + starts[i], 0);
  }
  return positions;
}

Context::Context(std::span<const int64_t> ids, std::span<const int64_t> positions,
                 std::span<const Rope> ropes, c10::Device device)
    : ids_(ids, device), positions_(to_tensor(positions, device)) {
  if (ropes.empty()) learned_positions_.emplace(positions, device);
  for (const Rope& own : ropes) {
    rope_tables_.push_back(rope_table(positions_, own.frequencies, own.factor));
  }
}

PackedContext::PackedContext(std::span<const int64_t> ids, std::vector<int64_t> starts,
                             std::span<const Rope> ropes, c10::Device device)
    : Context(ids, restarting_positions(starts), ropes, device),
      sequences_(std::move(starts), device),
      scans_(sequences_.starts(), device) {}

CachedContext::CachedContext(const CachedTokens& tokens, std::span<const Rope> ropes,
                             c10::Device device)
    : Context(tokens.ids, tokens.positions, ropes, device), scans_(tokens.routes, device) {
  for (const std::vector<TokenRun>& runs : tokens.runs) rows_.emplace_back(runs, device);
}

void CachedContext::attend_backward(const AttentionShape& /*shape*/, const Qkv& /*qkv*/,
                                    const Attended& /*attended*/, const Tensor& /*d_out*/,
                                    const Qkv& /*d_qkv*/) const {
  fail("no gradient flows through the KV cache");
}

}  // namespace headrace
