#include "plan/serving/expert_cache.h"
#include "plan/training/plan.h"

namespace headrace {

Json to_json(const ServingPlan& plan, const Model& model) {
  Footprint weights;
  int64_t in_place = 0;
  for (const ParameterEntries& own : plan.parameters) {
    if (own.copies == 0) continue;
    const Entry& entry = plan.entries[own.weights];
    weights.add(entry.home, entry.extent_bytes());
    in_place += entry.home == Home::kFile ? entry.bytes : 0;
  }
  const bool has_device = plan.vram_bytes > 0;
  const Footprint common = footprint_of({}, plan.common_slots);
  const auto cached = [&](Side side, bool any) {
    return any ? std::min(plan.cached_experts[static_cast<size_t>(side)], count_experts(plan)) : 0;
  };
  Footprint cache{plan.ram_pool_bytes()};
  cache.add(has_device ? Home::kDevice : Home::kRam, plan.pool_bytes() + plan.feature_bytes(model));
  const Footprint buffers = footprint_of({}, plan.slots);
  Footprint draft;
  if (plan.draft) {
    draft = {plan.draft->ram_bytes, plan.draft->vram_bytes};
    cache.ram_bytes -= plan.lent_bytes();
  }
  const Footprint temporaries{plan.ram_bytes - weights.ram_bytes - cache.ram_bytes -
                                  buffers.ram_bytes - draft.ram_bytes - plan.process_bytes,
                              has_device ? plan.workspace_bytes : 0};
  return {{"version", 1},
          {"task", "serve"},
          {"family", model.family},
          {"parameters", model.parameter_count()},
          {"active_parameters", model.active_parameter_count()},
          {"experts", count_experts(plan)},
          {"experts_cached_in_ram", cached(Side::kHost, buffers.ram_bytes > common.ram_bytes)},
          {"experts_cached_on_device",
           cached(Side::kDevice, buffers.device_bytes > common.device_bytes)},
          {"host_rows", plan.host_rows},
          {"precision", name_of(plan.precision)},
          {"weights", model.weights_name(plan.precision)},
          {"kv_type", plan.cache.is_int8() ? "int8" : name_of(plan.precision)},
          {"speculation", name_of(plan.speculation)},
          {"draft_rows", plan.speculation != Speculation::kOff ? plan.logit_rows() - 1 : 0},
          {"kv_tokens_beside_draft",
           plan.blocks_beside_draft.value_or(plan.pool.blocks) * kBlockTokens},
          {"step_tokens", plan.step_tokens},
          {"sequences", plan.most_running()},
          {"context_tokens", plan.context_tokens},
          {"media_rows", plan.media_rows},
          {"kv_tokens", plan.pool.blocks * kBlockTokens},
          {"kv_ram_tier_tokens", plan.ram_pool ? plan.ram_pool->blocks * kBlockTokens : 0},
          {"kv_token_bytes", plan.cache.bytes({1, 0, 0}) / kBlockTokens},
          {"kv_stored_token_bytes", plan.cache.block_bytes() / kBlockTokens},
          {"window_bytes", plan.cache.bytes({0, plan.cache.window_blocks(), 0})},
          {"state_bytes", plan.cache.state_bytes()},
          {"streamed_in_place_bytes", in_place},
          {"placement",
           {{"weights", to_json(weights)},
            {"kv cache", to_json(cache)},
            {"draft", to_json(draft)},
            {"buffers", to_json(buffers)},
            {"temporaries", to_json(temporaries)},
            {"process", to_json(Footprint{plan.process_bytes, plan.driver_bytes})}}},
          {"ram_bytes", plan.ram_bytes},
          {"vram_bytes", plan.vram_bytes},
          {"disk_bytes", plan.disk_bytes},
          {"remote_bytes", 0}};
}

}  // namespace headrace
