#include "infer/speculate/acceptance.h"

#include <cmath>

namespace headrace {
namespace {

// For each observation, of what all sequences have taught and of what one has.
constexpr double kSharedForgetting = 1e-4;
constexpr double kOwnForgetting = 5e-3;

size_t filter_for(const Evidence& evidence) { return evidence.belief > 0 ? 1 : 0; }

}  // namespace

Acceptance::Filter::Vector Acceptance::features_of(const Evidence& evidence) {
  const double length = std::log2(std::max(evidence.match_length, 1));
  if (evidence.belief == 0) return {1, length, evidence.share, std::log2(evidence.matches)};
  const double belief = std::clamp<double>(evidence.belief, 1e-3, 1 - 1e-4);
  return {1, std::log(belief / (1 - belief)), evidence.share * length, evidence.share};
}

double Acceptance::chance(const Evidence& evidence, const Sequence& sequence) const {
  const size_t filter = filter_for(evidence);
  const double odds =
      filters_[filter].predict(features_of(evidence)) + sequence.draft_bias.weights()[filter];
  return 1 / (1 + std::exp(-odds));
}

void Acceptance::rate(Draft& draft) const {
  std::vector<DraftNode>& nodes = draft.nodes;
  std::vector<float> sums(nodes.size());
  std::vector<const DraftNode*> likeliest(nodes.size());
  for (DraftNode& node : std::span(nodes).subspan(1)) {
    node.chance = static_cast<float>(chance(node.evidence, draft.sequence));
    sums[node.parent] += node.chance;
    const DraftNode*& best = likeliest[node.parent];
    if (best == nullptr || node.chance > best->chance) best = &node;
  }
  for (DraftNode& node : std::span(nodes).subspan(1)) {
    node.chance /= std::max(sums[node.parent], 1.0F);
    const bool counts = !chains_only_ || likeliest[node.parent] == &node;
    node.reach = counts ? node.chance * nodes[node.parent].reach : 0;
  }
}

void Acceptance::learn(const Draft& draft) {
  const std::vector<int32_t> path = draft.path_to(draft.last_accepted);
  Sequence& sequence = draft.sequence;
  for (const DraftNode& node : std::span(draft.nodes).subspan(1)) {
    const int64_t position = draft.root_position + node.depth;
    if (node.depth > std::ssize(path) || path[node.depth - 1] != node.parent ||
        position >= sequence.length()) {
      continue;
    }
    const double expected = chance(node.evidence, sequence);
    const double slope = (sequence.tokens[position] == node.token ? 1 : 0) - expected;
    const double curvature = expected * (1 - expected);
    const size_t filter = filter_for(node.evidence);
    filters_[filter].update(features_of(node.evidence), slope, curvature);
    filters_[filter].forget(kSharedForgetting);
    sequence.draft_bias.update({filter == 0 ? 1.0 : 0, filter == 1 ? 1.0 : 0}, slope, curvature);
    sequence.draft_bias.forget(kOwnForgetting * expected);
  }
}

}  // namespace headrace
