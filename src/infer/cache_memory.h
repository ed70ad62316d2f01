#pragma once

#include "infer/identity.h"
#include "kv/group_cache.h"
#include "kv/tiers/disk_tier.h"
#include "plan/serving/serving_plan.h"
#include "runtime/model_runtime.h"

// The pools and the tiers of an engine's cache, as its plan and its options have them.

namespace headrace {

struct CacheOptions {
  std::vector<DiskCacheSite> sites;  // By group, or none.
  ModelIdentity::Options identity;   // A lasting cache has it cover the weights in any case.
  bool always_loads = false;
  SharedTier shared;
  std::optional<std::filesystem::path> heat_file;  // Of the experts' cache.

  bool outlasts_process() const { return !sites.empty() || shared.make; }
};

// By group: where the device computes, or in the RAM behind it.
std::vector<BlockPool> make_pools(const ServingPlan& plan, Side side, const Allocator& allocate);

// By group, for those `pools` of the device.
std::vector<Tiers> make_tiers(const ServingPlan& plan, const CacheOptions& options,
                              std::span<const BlockPool> pools, ModelRuntime& runtime,
                              const Allocator& allocate);
// What those that outlast the process take of the RAM.
int64_t lasting_tiers_bytes(const Model& model, const CacheLayout& layout,
                            const CacheOptions& options);

}  // namespace headrace
