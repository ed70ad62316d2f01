#include "models/core/medium.h"

#include <algorithm>

namespace headrace {

const char* name_of(Modality modality) {
  return std::array{"image", "audio", "text"}[static_cast<size_t>(modality)];
}

// An image takes as many positions as its longer side has tokens.
void append_grid_positions(std::span<const Medium> media, int64_t begin, int64_t end,
                           std::vector<int64_t>& positions) {
  auto next = media.begin();
  int64_t saved = 0;
  for (int64_t token = begin; token < end; ++token) {
    for (; next != media.end() && next->end_token() <= token; ++next) {
      const int64_t columns = next->token_columns;
      if (columns > 0) saved += next->tokens - std::max(columns, next->tokens / columns);
    }
    if (next == media.end() || token < next->first_token || next->token_columns == 0) {
      positions.insert(positions.end(), 3, token - saved);
      continue;
    }
    const int64_t start = next->first_token - saved;
    const int64_t within = token - next->first_token;
    positions.insert(positions.end(), {start, start + within / next->token_columns,
                                       start + within % next->token_columns});
  }
}

}  // namespace headrace
