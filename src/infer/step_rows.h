#pragma once

#include <map>

#include "kv/tier.h"

namespace headrace {

// The rows of one step.
struct StepRows : CachedTokens {
  // The rows of one adapter are neighbours.
  struct Adapted {
    Reach tokens;
    Reach logit_rows;
  };
  // Which rows' last states are wanted beside the logits.
  enum class States : uint8_t { kNone, kOfLogitRows, kOfAll };

  explicit StepRows(const CacheLayout& cache) { runs.resize(cache.paged().size()); }

  // All but its run and its route.
  void add_token(TokenId id, int64_t position, bool has_logits, std::optional<int32_t> adapter) {
    if (adapter) {
      const auto starting = [](int64_t row) { return Reach{row, row}; };
      const Adapted empty{starting(std::ssize(ids)), starting(std::ssize(logit_rows))};
      Adapted& own = adapted.try_emplace(*adapter, empty).first->second;
      ++own.tokens.end;
      own.logit_rows.end += has_logits ? 1 : 0;
    }
    if (has_logits) logit_rows.push_back(std::ssize(ids));
    ids.push_back(id);
    positions.push_back(position);
  }

  std::vector<int64_t> logit_rows;
  std::map<int32_t, Adapted> adapted;
  Tensor features;  // That the splices take their rows from.
  const BlockPool* encoder_pool = nullptr;
  States states = States::kNone;
  std::vector<float> states_in;  // For an MTP head: one for each row.
};

}  // namespace headrace
