#include "cluster/worker_model.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {

WorkerModel WorkerModel::of(const Json& plan) try {
  const auto count = [&](const char* key) {
    return std::max<int64_t>(plan.at(key).get<int64_t>(), 1);
  };
  WorkerModel model{
      plan.value("role", Role::kBoth),
      plan.at("step_costs"),
      count("step_tokens"),
      count("sequences"),
      count("context_tokens"),
      count("kv_tokens"),
      std::max({count("kv_tokens"), count("kv_ram_tier_tokens"), count("kv_disk_tokens")}),
      count(plan.contains("kv_stored_token_bytes") ? "kv_stored_token_bytes" : "kv_token_bytes")};
  if (const Json& seconds = plan.at("pool_token_seconds"); !seconds.is_null()) {
    model.pool_token_seconds = seconds.get<double>();
  }
  return model;
} catch (const Json::exception& error) {
  refuse("this does not describe a worker: {}", error.what());
}

// As in the engine, the last token is always computed, and only a decode worker loads what would be
// quicker to compute.
WorkerModel::Start WorkerModel::start_of(int64_t prompt_tokens, int64_t local,
                                         int64_t pooled) const {
  local = std::min(local, prompt_tokens - 1);
  pooled = std::min(pooled, prompt_tokens - 1);
  if (!pool_token_seconds || pooled <= local) return {local};
  const double seconds = static_cast<double>(pooled - local) * *pool_token_seconds;
  const bool loads = role == Role::kDecode || seconds <= prefill_seconds(local, pooled);
  return loads ? Start{pooled, seconds} : Start{local};
}

double WorkerModel::prefill_seconds(int64_t cached_tokens, int64_t prompt_tokens) const {
  const int64_t tokens = prompt_tokens - cached_tokens;
  StepLoad load{.logit_rows = 1};
  load.add_run(static_cast<double>(cached_tokens), static_cast<double>(tokens));
  return costs.seconds(load, static_cast<double>(ceil_div(tokens, step_tokens)));
}

int64_t RecentPrefixes::leading_hits(std::span<const BlockKey> keys) const {
  return std::ranges::find_if(keys, [&](const BlockKey& key) { return !index_.find(key); }) -
         keys.begin();
}

// From the last block to the first, so that a prefix outlasts what follows it.
void RecentPrefixes::use(std::span<const BlockKey> keys) {
  index_.grow(std::min(index_.keyed() + std::ssize(keys), most_blocks_));
  if (index_.slots() == 0) return;
  for (const BlockKey& key : keys | std::views::reverse) index_.touch(key);
}

}  // namespace headrace
