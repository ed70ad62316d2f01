#pragma once

#include "models/core/model.h"
#include "plan/job.h"

// Which rank holds what. These are pure functions, so ranks agree without a word.
namespace headrace {

// A range of a parameter's values, in whole slices. A slice is what an update and a checkpoint's
// record cover, so neither depends on the number of ranks.
struct Shard {
  int32_t rank = 0;
  int64_t first = 0;
  int64_t values = 0;
};

struct ParameterShards {
  std::vector<Shard> shards;  // In order, and at most one for a rank.
  // Every rank computes with it. So it is gathered before each use, and its gradient is reduced.
  bool travels = false;

  // It has no values if that rank holds none.
  Shard of(int32_t rank) const;
};

// By parameter. Each slice goes to the rank that holds least so far. A frozen parameter is whole on
// every rank that computes with it.
std::vector<ParameterShards> deal_shards(const Model& model, const Ranks& ranks,
                                         int64_t slice_values);

// The first of a layer's experts that a rank computes, or for `ranks.count` their number.
inline int32_t first_expert_of(int32_t rank, const Ranks& ranks, int32_t experts) {
  return rank * experts / ranks.count;
}

// How attention's heads are shared by the ranks that split a sequence. Key heads are first
// repeated, as often as it takes to give each rank as many as the others, where that can be done.
struct HeadShares {
  HeadShares(int64_t heads, int64_t kv_heads, int32_t ranks);

  // Counted in repeated key heads.
  int64_t first_of(int32_t rank) const { return rank * key_heads / ranks; }

  int32_t ranks;
  int64_t repeats = 1;
  int64_t key_heads = 0;
  int64_t queries_per_key = 0;
};

// Throws InputError unless the model can be split so.
void check_ranks(const Model& model, const Ranks& ranks);

}  // namespace headrace
