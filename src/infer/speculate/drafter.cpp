#include "infer/speculate/drafter.h"

namespace headrace {

Prices::Choice Prices::choose(Drafts& drafts) const {
  std::vector<DraftPick> picks = by_reach(drafts, least_reach);
  std::erase_if(picks, [](DraftPick pick) { return pick.node == 0; });
  const size_t most = of_rows.size() - 1;
  size_t best = 0;
  double best_gain = 0;
  double tokens = 0;
  for (size_t count = 1; count <= std::min(picks.size(), most); ++count) {
    tokens += picks[count - 1]->reach;
    if (tokens - of_rows[count] < best_gain) continue;
    best = count;
    best_gain = tokens - of_rows[count];
  }
  picks.resize(best);
  const double threshold = best == most ? picks.back()->reach : of_rows[best + 1] - of_rows[best];
  return {std::move(picks), std::max(threshold, least_reach)};
}

}  // namespace headrace
