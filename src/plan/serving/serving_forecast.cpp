#include "plan/serving/serving_forecast.h"

#include <cmath>

#include "plan/serving/expert_cache.h"
#include "plan/serving/host_share.h"
#include "plan/serving/step_costs.h"

namespace headrace {
namespace {

constexpr int64_t kTypicalKeys = 512;

bool runs_on_host(const ServingPlan& plan, const Model& model, const StageCall& call,
                  int64_t tokens) {
  if (tokens > plan.sequences) return false;
  if (call.kind != Call::Kind::kRoute) {
    return tokens <= plan.host_rows && suits_the_host(plan, model, call);
  }
  const RouterShape shape = model.stage(call.stage).router().value();
  return tokens * shape.chosen <= plan.host_rows * shape.experts &&
         suits_the_host(plan, model, plan.experts_of(call)[0]);
}

// Of the memory that the device computes in.
double bandwidth_of(const ServingPlan& plan, const Hardware& hardware) {
  return hardware.device.is_gpu ? hardware.rates(plan.precision).values_per_second *
                                      static_cast<double>(size_of(plan.precision))
                                : hardware.host.bytes_per_second;
}

// A tile of the embedding that lives elsewhere is fetched whole, if a token is in it.
void add_looked_up(const ServingPlan& plan, const Model& model, const Hardware& hardware,
                   const Tile& tile, int64_t tokens, Footprint& weights) {
  const Entry& entry = plan.entries[plan.parameters[tile.id].weights];
  if (entry.home == (hardware.shares_memory() ? Home::kRam : Home::kDevice)) return;
  const double missed = 1 - static_cast<double>(tile.rows) / static_cast<double>(model.vocabulary);
  weights.add(entry.home == Home::kFile ? Home::kDisk : entry.home,
              std::llround(static_cast<double>(entry.bytes) * (1 - std::pow(missed, tokens))));
}

// A router stands for its experts too.
Footprint weights_of(const ServingPlan& plan, const Model& model, const StageCall& call,
                     int64_t tokens) {
  Footprint bytes = expected_expert_bytes(plan, model, call, tokens);
  for (const Use& use : call.uses) {
    const Entry& entry = plan.entries[use.entry];
    bytes.add(entry.home == Home::kFile ? Home::kDisk : entry.home, entry.bytes);
  }
  return bytes;
}

// A line through the least step and the largest, with attention apart.
StepCosts predict_costs(const ServingPlan& plan, const Model& model, const Hardware& hardware) {
  const Rates& rates = hardware.rates(plan.precision);
  StepCosts costs{
      .step_seconds = predict_step(plan, model, hardware, 1, 1).slowest().first,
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
      predict_step(plan, model, hardware, plan.step_tokens, 1).slowest().first - costs.step_seconds;
  costs.token_seconds = std::max(more_seconds / static_cast<double>(plan.step_tokens) -
                                     kTypicalKeys * costs.prefill_pair_seconds,
                                 0.0);
  return costs;
}

}  // namespace

Hardware with_usual_rates(Hardware hardware) {
  const bool is_gpu = hardware.device.is_gpu;
  const double flops = is_gpu ? 2e14 : 6e10 * hardware.host.threads;
  hardware.host.bytes_per_second = std::min(1e10 * hardware.host.threads, 6e10);
  const double values = (is_gpu ? 1.5e12 : hardware.host.bytes_per_second) / 2;
  hardware.device.bf16 = hardware.device.fp32 = {flops, flops, values, 0};
  hardware.link.bytes_per_second = 2e10;
  hardware.disk.read_bytes_per_second = 2e9;
  return hardware;
}

std::pair<double, const char*> StepTime::slowest() const {
  using Part = std::pair<double, const char*>;
  return std::ranges::max({Part{compute_seconds, "compute"}, Part{memory_seconds, "memory"},
                           Part{link_seconds, "link"}, Part{disk_seconds, "disk"}},
                          {}, &Part::first);
}

StepTime predict_step(const ServingPlan& plan, const Model& model, const Hardware& hardware,
                      int64_t tokens, int64_t logit_rows) {
  Work work;
  Footprint weights;
  int64_t on_host_bytes = 0;
  const int32_t last_mixing = model.last_mixing_stage();
  for (const StageCall& call : plan.calls) {
    if (call.stage < model.first_text_stage()) continue;
    if (!model.stage(call.stage).has_input()) {
      for (const Tile& tile : call.tiles) {
        add_looked_up(plan, model, hardware, tile, tokens, weights);
      }
      continue;
    }
    if (call.kind == Call::Kind::kExperts) continue;  // Their router stands for them.
    if (!call.tiles.empty()) {
      work += Work::product(logit_rows, call.tiles[0].rows, model.hidden);
    } else if (call.is_first) {
      const int64_t rows = call.stage > last_mixing ? logit_rows : tokens;
      work += model.blocks[call.stage]->work({rows, 2 * kTypicalKeys}).forward;
    }
    const Footprint own = weights_of(plan, model, call, tokens);
    weights = {weights.ram_bytes + own.ram_bytes, weights.device_bytes + own.device_bytes,
               weights.disk_bytes + own.disk_bytes};
    if (runs_on_host(plan, model, call, tokens)) on_host_bytes += own.ram_bytes + own.disk_bytes;
  }
  const auto from_disk = static_cast<double>(weights.disk_bytes);
  const double uploaded = from_disk + static_cast<double>(weights.ram_bytes - on_host_bytes);
  const double all = uploaded + static_cast<double>(weights.device_bytes);
  const Rates& rates = hardware.rates(plan.precision);
  const auto value_bytes = static_cast<double>(size_of(plan.precision));
  work.values = std::max(work.values - all / value_bytes, 0.0);
  const double memory_seconds = all / bandwidth_of(plan, hardware) +
                                static_cast<double>(on_host_bytes) / hardware.host.bytes_per_second;
  return {rates.seconds(work), memory_seconds,
          hardware.shares_memory() ? 0 : uploaded / hardware.link.bytes_per_second,
          from_disk / hardware.disk.read_bytes_per_second};
}

Footprint streamed_bytes(const ServingPlan& plan, const Model& model, const Hardware& hardware) {
  Footprint bytes;
  for (const StageCall& call : plan.calls) {
    if (call.stage < model.first_text_stage() || !model.stage(call.stage).has_input() ||
        call.kind == Call::Kind::kExperts) {
      continue;
    }
    const Footprint own = weights_of(plan, model, call, 1);
    bytes.disk_bytes += own.disk_bytes;
    bytes.ram_bytes += hardware.shares_memory() ? 0 : own.ram_bytes;
  }
  return bytes;
}

Json predict_serving(const ServingPlan& plan, const Model& model, const Hardware& hardware) {
  const auto rate = [&](int64_t tokens, int64_t logit_rows) {
    return static_cast<double>(tokens) /
           predict_step(plan, model, hardware, tokens, logit_rows).slowest().first;
  };
  const auto [seconds, limit] = predict_step(plan, model, hardware, 1, 1).slowest();
  return {
      {"step_seconds", seconds},
      {"limited_by", limit},
      {"tokens_per_second", 1 / seconds},
      {"batch_tokens_per_second", rate(plan.most_running(), plan.most_running())},
      {"step_costs", predict_costs(plan, model, hardware)},
      {"pool_token_seconds", static_cast<double>(plan.cache.block_bytes()) / kBlockTokens /
                                 hardware.network.value_or(Hardware::Network()).bytes_per_second},
      {"prefill_tokens_per_second", rate(plan.step_tokens, 1)}};
}

}  // namespace headrace
