#include "plan/training/shards.h"

#include <algorithm>

#include "base/error.h"

namespace headrace {
namespace {

// By parameter: the one rank that computes with it, if there is one.
std::vector<std::optional<int32_t>> expert_owners(const Model& model, const Ranks& ranks) {
  std::vector<std::optional<int32_t>> owners(model.parameters.size());
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    const int32_t experts =
        ranks.splits_experts ? block->router().value_or(RouterShape()).experts : 0;
    for (int32_t expert = 0, rank = 0; expert < experts; ++expert) {
      while (expert >= first_expert_of(rank + 1, ranks, experts)) ++rank;
      for (const ParameterId id : model.with_adapters(block->expert_parameters(expert))) {
        owners[id] = rank;
      }
    }
  }
  return owners;
}

// Only the last slice may be short, so the rank that gets it comes last.
std::vector<Shard> deal_slices(int64_t size, int64_t slice_values, std::vector<int64_t>& held) {
  const auto count = static_cast<int32_t>(held.size());
  std::vector<int64_t> values(count);
  int32_t last = 0;
  for (int64_t left = size; left > 0; left -= slice_values) {
    last = static_cast<int32_t>(std::ranges::min_element(held) - held.begin());
    held[last] += std::min(left, slice_values);
    values[last] += std::min(left, slice_values);
  }
  std::vector<Shard> shards;
  int64_t first = 0;
  for (int32_t turn = 1; turn <= count; ++turn) {
    const int32_t rank = (last + turn) % count;
    if (values[rank] > 0) shards.push_back({rank, first, values[rank]});
    first += values[rank];
  }
  return shards;
}

}  // namespace

Shard ParameterShards::of(int32_t rank) const {
  const auto found = std::ranges::find(shards, rank, &Shard::rank);
  return found != shards.end() ? *found : Shard{rank};
}

std::vector<ParameterShards> deal_shards(const Model& model, const Ranks& ranks,
                                         int64_t slice_values) {
  const std::vector<std::optional<int32_t>> owners = expert_owners(model, ranks);
  std::vector<ParameterShards> dealt(model.parameters.size());
  std::vector<int64_t> held(ranks.count);
  for (ParameterId id = 0; id < std::ssize(dealt); ++id) {
    const int64_t size = model.parameters[id].size();
    if (owners[id] || model.parameters[id].is_frozen) {
      dealt[id] = {{{owners[id].value_or(ranks.own), 0, size}}};
    } else {
      dealt[id] = {deal_slices(size, slice_values, held), ranks.count > 1};
    }
  }
  return dealt;
}

HeadShares::HeadShares(int64_t heads, int64_t kv_heads, int32_t ranks) : ranks(ranks) {
  const int64_t group = heads / kv_heads;
  while (repeats < group && (group % repeats != 0 || kv_heads * repeats % ranks != 0)) ++repeats;
  key_heads = kv_heads * repeats;
  queries_per_key = group / repeats;
}

void check_ranks(const Model& model, const Ranks& ranks) {
  if (ranks.count % ranks.sequence != 0) {
    refuse("--sequence-parallel {} does not divide the number of ranks, which is {}\n  {}",
           ranks.sequence, ranks.count,
           ranks.count == 1 ? "Start several with torchrun, or plan for them with --ranks."
                            : "Each sequence is split among that many of them.");
  }
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    if (const auto shape = block->cache_shape(); shape && shape->heads < ranks.sequence) {
      refuse("--sequence-parallel {} is more than the model's {} attention heads", ranks.sequence,
             shape->heads);
    }
    if (ranks.sequence > 1 && block->state_shape()) {
      refuse("--sequence-parallel cannot split this model's recurrent layers\n  Leave it out.");
    }
    if (const auto router = block->router();
        ranks.splits_experts && router && router->experts < ranks.count) {
      refuse("--expert-parallel needs an expert for each of the {} ranks, and a layer has {}",
             ranks.count, router->experts);
    }
  }
  if (ranks.splits_experts && !model.has_experts()) {
    refuse("--expert-parallel: this model has no experts");
  }
}

}  // namespace headrace
