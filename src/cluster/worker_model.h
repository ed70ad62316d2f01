#pragma once

#include <optional>

#include "kv/block_index.h"
#include "plan/serving/step_costs.h"

namespace headrace {

enum class Role : uint8_t { kBoth, kPrefill, kDecode };

NLOHMANN_JSON_SERIALIZE_ENUM(Role, {{Role::kBoth, "both"},
                                    {Role::kPrefill, "prefill"},
                                    {Role::kDecode, "decode"}})

// All that a cluster knows of one of its servers.
struct WorkerModel {
  Role role = Role::kBoth;
  StepCosts costs;
  int64_t step_tokens = 1;
  int64_t sequences = 1;
  int64_t context_tokens = 0;
  int64_t kv_tokens = 0;     // For the requests that run.
  int64_t cache_tokens = 0;  // In its largest tier, but for the pool.
  int64_t kv_token_bytes = 1;
  std::optional<double> pool_token_seconds;  // To load one from the pool, if it has one that works.

  // From a plan of inference that has `step_costs`. Throws InputError if it is no such thing.
  static WorkerModel of(const Json& plan);

  // To bring a prompt from `local` tokens to all, where the pool has `pooled`.
  struct Start {
    int64_t cached_tokens = 0;
    double load_seconds = 0;
  };
  Start start_of(int64_t prompt_tokens, int64_t local, int64_t pooled) const;

  // Without the decoding that shares its steps.
  double prefill_seconds(int64_t cached_tokens, int64_t prompt_tokens) const;
};

// The prompts that a cache of some size still holds, if what was used longest ago gives way.
class RecentPrefixes {
 public:
  explicit RecentPrefixes(int64_t blocks = 0) : most_blocks_(blocks) {}

  int64_t leading_hits(std::span<const BlockKey> keys) const;
  void use(std::span<const BlockKey> keys);

 private:
  int64_t most_blocks_;
  BlockIndex index_{0};
};

}  // namespace headrace
