#include <cmath>

#include "models/blocks/expert_block.h"
#include "plan/serving/expert_cache.h"
#include "plan/serving/host_share.h"
#include "plan/serving/step_costs.h"
#include "plan/training/plan.h"

namespace headrace {
namespace {

constexpr int64_t kTypicalKeys = 512;

struct StepTime {
  double seconds = 0;
  const char* limited_by = "";
};

bool runs_on_host(const ServingPlan& plan, const Model& model, const ServingPlan::Visit& visit,
                  int64_t tokens) {
  if (tokens > plan.sequences) return false;
  if (visit.experts.empty()) return tokens <= plan.host_rows && suits_the_host(plan, model, visit);
  const RouterShape shape = as_experts(model.stage(visit.stage))->shape();
  return tokens * shape.chosen <= plan.host_rows * shape.experts &&
         suits_the_host(plan, model, visit.experts[0]);
}

// Of the memory that the device computes in.
double bandwidth_of(const ServingPlan& plan, const Hardware& hardware) {
  return hardware.device.is_gpu ? hardware.rates(plan.precision).values_per_second *
                                      static_cast<double>(size_of(plan.precision))
                                : hardware.host.bytes_per_second;
}

// A tile of the embedding that lives elsewhere is fetched whole, if a token is in it.
void add_looked_up(const ServingPlan& plan, const Model& model, const Hardware& hardware,
                   const ServingPlan::Visit& visit, int64_t tokens, Footprint& weights) {
  if (!visit.tile) return;
  const Entry& entry = plan.entries[plan.parameters[visit.tile->id].weights];
  if (entry.home == (hardware.shares_memory() ? Home::kRam : Home::kDevice)) return;
  const double missed =
      1 - static_cast<double>(visit.tile->rows) / static_cast<double>(model.vocabulary);
  weights.add(entry.home == Home::kFile ? Home::kDisk : entry.home,
              std::llround(static_cast<double>(entry.bytes) * (1 - std::pow(missed, tokens))));
}

// Transfers overlap compute, so a step takes as long as the slowest of them.
StepTime time_step(const ServingPlan& plan, const Model& model, const Hardware& hardware,
                   int64_t tokens, int64_t logit_rows) {
  Work work;
  Footprint weights;
  int64_t on_host_bytes = 0;
  const int32_t last_mixing = model.last_mixing_stage();
  for (const ServingPlan::Visit& visit : plan.visits) {
    if (visit.stage == 0) {
      add_looked_up(plan, model, hardware, visit, tokens, weights);
      continue;
    }
    if (visit.tile) {
      work += Work::product(logit_rows, visit.tile->rows, model.hidden);
    } else if (!visit.merges) {
      const int64_t rows = visit.stage > last_mixing ? logit_rows : tokens;
      work += model.blocks[visit.stage]->work({rows, 2 * kTypicalKeys}).forward;
    }
    Footprint own = expected_expert_bytes(plan, model, visit, tokens);
    for (const Use& use : visit.uses) {
      const Entry& entry = plan.entries[use.entry];
      own.add(entry.home == Home::kFile ? Home::kDisk : entry.home, entry.bytes);
    }
    weights = {weights.ram_bytes + own.ram_bytes, weights.device_bytes + own.device_bytes,
               weights.disk_bytes + own.disk_bytes};
    if (runs_on_host(plan, model, visit, tokens)) on_host_bytes += own.ram_bytes + own.disk_bytes;
  }
  const auto from_disk = static_cast<double>(weights.disk_bytes);
  const double uploaded = from_disk + static_cast<double>(weights.ram_bytes - on_host_bytes);
  const double all = uploaded + static_cast<double>(weights.device_bytes);
  const Rates& rates = hardware.rates(plan.precision);
  const auto value_bytes = static_cast<double>(size_of(plan.precision));
  work.values = std::max(work.values - all / value_bytes, 0.0);
  const double memory_seconds = all / bandwidth_of(plan, hardware) +
                                static_cast<double>(on_host_bytes) / hardware.host.bytes_per_second;
  return std::ranges::max(
      {StepTime{rates.seconds(work), "compute"}, StepTime{memory_seconds, "memory"},
       StepTime{hardware.shares_memory() ? 0 : uploaded / hardware.link.bytes_per_second, "link"},
       StepTime{from_disk / hardware.disk.read_bytes_per_second, "disk"}},
      {}, &StepTime::seconds);
}

// A line through the least step and the largest, with attention apart.
StepCosts predict_costs(const ServingPlan& plan, const Model& model, const Hardware& hardware) {
  const Rates& rates = hardware.rates(plan.precision);
  StepCosts costs{
      .step_seconds = time_step(plan, model, hardware, 1, 1).seconds,
      .logit_row_seconds =
          Work::product(1, model.vocabulary, model.hidden).product_flops / rates.product_flops,
      .decode_key_seconds = static_cast<double>(plan.cache.block_bytes()) / kBlockTokens /
                            bandwidth_of(plan, hardware)};
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    const std::optional<CacheShape> shape = block->cache_shape();
    if (!shape || block->borrows_cache()) continue;
    const auto flops = [&](int64_t keys) {
      return Work::attention(shape->heads, keys, shape->head_dim).attention_flops;
    };
    costs.prefill_pair_seconds += (flops(1) - flops(0)) / rates.attention_flops;
  }
  const double more_seconds =
      time_step(plan, model, hardware, plan.step_tokens, 1).seconds - costs.step_seconds;
  costs.token_seconds = std::max(more_seconds / static_cast<double>(plan.step_tokens) -
                                     kTypicalKeys * costs.prefill_pair_seconds,
                                 0.0);
  return costs;
}

}  // namespace

Json to_json(const ServingPlan& plan, const Model& model) {
  Footprint weights;
  int64_t in_place = 0;
  for (const ServingPlan::ParameterEntries& own : plan.parameters) {
    const Entry& entry = plan.entries[own.weights];
    weights.add(entry.home, entry.extent_bytes());
    in_place += entry.home == Home::kFile ? entry.bytes : 0;
  }
  const bool has_device = plan.vram_bytes > 0;
  const Footprint common = footprint_of({}, plan.common_slots);
  const auto cached = [&](Side side, bool any) {
    return any ? std::min(plan.cached_experts[static_cast<size_t>(side)], count_experts(plan)) : 0;
  };
  Footprint cache{plan.ram_blocks * plan.cache.block_bytes()};
  cache.add(has_device ? Home::kDevice : Home::kRam, plan.blocks * plan.cache.block_bytes());
  const Footprint buffers = footprint_of({}, plan.slots);
  const Footprint temporaries{
      plan.ram_bytes - weights.ram_bytes - cache.ram_bytes - buffers.ram_bytes - plan.process_bytes,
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
          {"step_tokens", plan.step_tokens},
          {"sequences", plan.most_running()},
          {"context_tokens", plan.context_tokens},
          {"kv_tokens", plan.blocks * kBlockTokens},
          {"kv_ram_tier_tokens", plan.ram_blocks * kBlockTokens},
          {"kv_token_bytes", plan.cache.block_bytes() / kBlockTokens},
          {"state_bytes", plan.cache.state_blocks * plan.cache.block_bytes()},
          {"streamed_in_place_bytes", in_place},
          {"placement",
           {{"weights", to_json(weights)},
            {"kv cache", to_json(cache)},
            {"buffers", to_json(buffers)},
            {"temporaries", to_json(temporaries)},
            {"process", to_json(Footprint{plan.process_bytes, plan.driver_bytes})}}},
          {"ram_bytes", plan.ram_bytes},
          {"vram_bytes", plan.vram_bytes},
          {"disk_bytes", plan.disk_bytes},
          {"remote_bytes", 0}};
}

Json predict_serving(const ServingPlan& plan, const Model& model, const Hardware& hardware) {
  const auto rate = [&](int64_t tokens, int64_t logit_rows) {
    return static_cast<double>(tokens) /
           time_step(plan, model, hardware, tokens, logit_rows).seconds;
  };
  const StepTime one = time_step(plan, model, hardware, 1, 1);
  return {
      {"step_seconds", one.seconds},
      {"limited_by", one.limited_by},
      {"tokens_per_second", 1 / one.seconds},
      {"batch_tokens_per_second", rate(plan.most_running(), plan.most_running())},
      {"step_costs", predict_costs(plan, model, hardware)},
      {"pool_token_seconds", static_cast<double>(plan.cache.block_bytes()) / kBlockTokens /
                                 hardware.network.value_or(Hardware::Network()).bytes_per_second},
      {"prefill_tokens_per_second", rate(plan.step_tokens, 1)}};
}

}  // namespace headrace
