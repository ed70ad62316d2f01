#include "infer/cache_memory.h"

#include "kv/tiers/joint_tier.h"
#include "kv/tiers/ram_tier.h"

namespace headrace {
namespace {

using TierMaker = std::function<std::unique_ptr<Tier>(BlockPool)>;

bool was_joint(const CacheLayout& layout) {
  return layout.groups[0].number > 0 && !layout.is_int8();
}

DiskCacheSite joint_site(const CacheOptions& options, const JointLayout& layout) {
  return options.sites.empty() ? DiskCacheSite()
                               : stored_site(options.sites[0].folder.parent_path(), layout.joint());
}

}  // namespace

std::vector<BlockPool> make_pools(const ServingPlan& plan, Side side, const Allocator& allocate) {
  std::vector<BlockPool> pools;
  for (const CacheGroup& group : plan.cache.groups) {
    const bool is_behind = side == Side::kHost;
    const int64_t slots = (is_behind ? plan.ram_pool.value() : plan.pool).of(group);
    const int64_t layers =
        is_behind ? group.layers : std::min(group.layers, plan.pool_layers.value_or(INT64_MAX));
    pools.push_back(
        {group, slots, allocate(side, slots * layers * group.layer_bytes, "the KV cache"), layers});
  }
  return pools;
}

std::vector<Tiers> make_tiers(const ServingPlan& plan, const CacheOptions& options,
                              std::span<const BlockPool> pools, ModelRuntime& runtime,
                              const Allocator& allocate) {
  std::vector<Tiers> tiers(pools.size());
  if (plan.pool_layers) {
    HEADRACE_CHECK(!options.outlasts_process(),
                   "Engine: a lasting cache needs a pool with every layer");
    return tiers;
  }
  const std::vector<BlockPool> in_ram = plan.ram_pool ? make_pools(plan, Side::kHost, allocate)
                                                      : std::vector(pools.begin(), pools.end());
  const auto on_disk = [&](const DiskCacheSite& site) -> TierMaker {
    return [&runtime, site](BlockPool above) {
      return std::make_unique<DiskTier>(site, std::move(above), runtime.disk());
    };
  };
  std::vector<std::shared_ptr<JointStore>> stores;
  if (options.outlasts_process() && was_joint(plan.cache)) {
    const JointLayout layout(runtime.model(), plan.cache);
    const DiskCacheSite site = joint_site(options, layout);
    if (site.max_slots > 0) stores.push_back(std::make_shared<JointStore>(layout, on_disk(site)));
    if (options.shared.make) {
      stores.push_back(std::make_shared<JointStore>(layout, options.shared.make));
    }
  }
  for (size_t group = 0; group < pools.size(); ++group) {
    Tiers& own = tiers[group];
    if (plan.ram_pool) {
      own.push_back(
          std::make_unique<RamTier>(runtime.resources().device, pools[group], in_ram[group]));
    }
    if (!options.sites.empty()) own.push_back(on_disk(options.sites[group])(in_ram[group]));
    if (options.shared.make) own.push_back(options.shared.make(in_ram[group]));
    for (const std::shared_ptr<JointStore>& store : stores) {
      own.push_back(std::make_unique<JointTier>(store, group, in_ram[group]));
    }
  }
  return tiers;
}

int64_t lasting_tiers_bytes(const Model& model, const CacheLayout& layout,
                            const CacheOptions& options) {
  std::vector<CacheGroup> groups = layout.groups;
  int64_t slots = 0;
  int64_t bytes = 0;
  if (options.outlasts_process() && was_joint(layout)) {
    const JointLayout old(model, layout);
    groups.push_back(old.joint());
    slots = joint_site(options, old).max_slots +
            2 * std::ssize(layout.groups) * JointTier::kKnownBlocks;
    bytes = 2 * old.joint().layer_bytes;
  }
  for (const DiskCacheSite& site : options.sites) slots += site.max_slots;
  for (const CacheGroup& group : groups) {
    bytes += options.shared.make ? options.shared.ram_bytes(group) : 0;
  }
  return bytes + slots * kBlockIndexBytes / 2;
}

}  // namespace headrace
