#include "infer/speculate/draft.h"

#include <algorithm>

namespace headrace {

Draft::Draft(Sequence& of, int64_t most)
    : sequence(of),
      root_position(of.length() - 1),
      most_depth(std::min(most, of.max_length - of.length() - 1)),
      nodes{{of.tokens.back()}} {}

int32_t Draft::child(int32_t parent, TokenId token) const {
  for (int32_t node = parent + 1; node < std::ssize(nodes); ++node) {
    if (nodes[node].parent == parent && nodes[node].token == token) return node;
  }
  return -1;
}

Evidence& Draft::evidence_for(int32_t parent, TokenId token) {
  if (const int32_t found = child(parent, token); found >= 0) return nodes[found].evidence;
  nodes.push_back({token, parent, nodes[parent].depth + 1});
  return nodes.back().evidence;
}

bool Draft::can_go_on(const DraftNode& node) const {
  return node.parent < 0 || (node.depth <= most_depth &&
                             std::ranges::count(sequence.request.end_ids, node.token) == 0);
}

std::vector<int32_t> Draft::path_to(int32_t node) const {
  std::vector<int32_t> path(nodes[node].depth + 1);
  for (; node >= 0; node = nodes[node].parent) path[nodes[node].depth] = node;
  return path;
}

std::vector<DraftPick> by_reach(Drafts& drafts, double least) {
  std::vector<DraftPick> picks;
  for (Draft& draft : drafts) {
    for (int32_t node = 0; node < std::ssize(draft.nodes); ++node) {
      const DraftNode& own = draft.nodes[node];
      if (own.reach > 0 && own.reach >= least && draft.can_go_on(own)) {
        picks.push_back({&draft, node});
      }
    }
  }
  std::ranges::stable_sort(picks, std::greater(), [](DraftPick pick) { return pick->reach; });
  return picks;
}

}  // namespace headrace
