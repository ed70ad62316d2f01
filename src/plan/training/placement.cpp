#include "plan/training/placement.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/bisect.h"
#include "plan/training/overheads.h"
#include "plan/training/sample.h"

namespace headrace {
namespace {

// A request costs as much as this many bytes, so entries under it are worth the most in memory.
constexpr int64_t kSmallEntryBytes = 64 * kKiB;

double spread_key(size_t index) {
  const double turns = static_cast<double>(index) * std::numbers::phi;
  return turns - std::floor(turns);
}

// Orders a list so that every prefix is spread evenly over it, starting with its first item. The
// traffic of what is left out is then spread evenly over the step.
template <class Item>
void spread_evenly(std::vector<Item>& items) {
  std::vector<std::pair<double, Item>> keyed;
  keyed.reserve(items.size());
  for (Item& item : items) {
    keyed.emplace_back(spread_key(keyed.size()), std::move(item));
  }
  std::ranges::sort(keyed, {}, &std::pair<double, Item>::first);
  for (size_t i = 0; i < items.size(); ++i) items[i] = std::move(keyed[i].second);
}

template <class Fits>
std::optional<size_t> most_that_fit(size_t all, const Fits& fits) {
  if (fits(all)) return all;
  if (!fits(0)) return std::nullopt;
  return bisect(0, static_cast<int64_t>(all), fits);
}

using EntryIds = std::vector<std::optional<EntryId>>;

EntryIds edges_of(const Layout::StageEntries& stage, Edge::Life life, int64_t widest = INT64_MAX) {
  EntryIds ids;
  for (size_t i = 0; i < stage.edges.size(); ++i) {
    if (stage.edges[i].life == life && stage.edges[i].width <= widest) ids.push_back(stage.ids[i]);
  }
  return ids;
}

// Those that every tile or block touches.
EntryIds hot_entries(const Layout& layout) {
  EntryIds ids = {layout.d_hidden};
  const auto add_edges = [&](const Layout::StageEntries& stage, Edge::Life life) {
    std::ranges::copy(edges_of(stage, life), std::back_inserter(ids));
  };
  add_edges(layout.stages.back(), Edge::Life::kPassing);
  for (const StageCall& call : layout.calls) {
    const int32_t edge = layout.is_head(call.stage) ? EdgeUse::kInput : EdgeUse::kOutput;
    if (!call.tiles.empty()) ids.push_back(layout.entry_of(call.stage, edge));
  }
  for (size_t stage = 0; stage < layout.stages.size(); ++stage) {
    ids.push_back(layout.stages[stage].d_output);
    add_edges(layout.stages[stage], Edge::Life::kPassing);
    if (!layout.stages[stage].is_rebuilt) continue;
    ids.push_back(layout.stages[stage + 1].input);
    add_edges(layout.stages[stage], Edge::Life::kSaved);
  }
  for (const Layout::BypassEntries& own : layout.bypasses) {
    if (own.first_reader != own.last_reader) ids.insert(ids.end(), {own.value, own.gradient});
  }
  return ids;
}

void choose_update_sides(Layout& layout, const Policy& policy) {
  for (const ParameterId id : layout.trained_ids) {
    ParameterEntries& own = layout.parameters[id];
    const bool there = layout.entries[own.weights].home == Home::kDevice ||
                       layout.entries[own.state].home == Home::kDevice;
    own.update_side = there || policy.updates_all_on_device ? Side::kDevice : Side::kHost;
  }
}

// The frozen start of an encoder is used only until every medium has been through it.
std::vector<bool> idle_parameters(const Layout& layout) {
  std::vector<bool> is_idle(layout.parameters.size());
  for (const StageCall& call : layout.frozen_calls) {
    for (const ParameterId id : call.parameters) is_idle[id] = true;
  }
  return is_idle;
}

}  // namespace

Placer::Placer(const Model& model, const Job& job, const Hardware& hardware, const Budgets& budgets,
               const StepShape& shape)
    : model_(model),
      job_(job),
      hardware_(hardware),
      budgets_(budgets),
      plan_{make_layout(model, shape, job.saves,
                        job.ranks.count > 1 ? INT32_MAX : sampled_experts(model))},
      sizer_(plan_.layout, hardware.shares_memory()),
      is_looked_up_(model.parameters.size()) {
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    for (const Tile& tile : block->table()) is_looked_up_[tile.id] = !block->has_input();
  }
}

std::optional<Plan> Placer::fit(const Policy& policy) {
  rank_units(policy);
  const std::optional<size_t> on_device =
      hardware_.shares_memory() ? 0 : most_that_fit(units_.size(), [&](size_t count) {
        return place(policy, count, 0).vram_bytes <= budgets_.vram_bytes;
      });
  if (!on_device) return std::nullopt;
  // Loading and saving what lives on the device takes slots in RAM, which may not be there.
  std::optional<Plan> plan = fit_ram(policy, *on_device);
  return plan || *on_device == 0 ? plan : fit_ram(policy, 0);
}

std::optional<Plan> Placer::fit_ram(const Policy& policy, size_t on_device) {
  const std::optional<size_t> in_ram = most_that_fit(units_.size(), [&](size_t count) {
    const Plan& plan = place(policy, on_device, count);
    return plan.ram_bytes <= budgets_.ram_bytes && plan.vram_bytes <= budgets_.vram_bytes;
  });
  return in_ram ? std::optional(place(policy, on_device, *in_ram)) : std::nullopt;
}

// For a tiny model, the smallest plan is the one that needs no slots.
Plan Placer::smallest(const Policy& policy) {
  rank_units(policy);
  const int64_t resident_bytes = place(policy, 0, units_.size()).ram_bytes;
  return place(policy, 0, place(policy, 0, 0).ram_bytes < resident_bytes ? 0 : units_.size());
}

Placer::Unit Placer::unit_of(std::vector<EntryId> entries) const {
  Unit unit{std::move(entries)};
  for (const EntryId id : unit.entries) unit.bytes += plan_.layout.entries[id].bytes;
  return unit;
}

// The last block's come first, as they are wanted again soonest.
std::vector<Placer::Unit> Placer::saved_units() const {
  const Layout& layout = plan_.layout;

  std::vector<Unit> units;
  for (auto stage = std::ssize(model_.blocks) - 1; stage >= 0; --stage) {
    if (layout.stages[stage].saved.empty() || layout.stages[stage].is_rebuilt) continue;
    Unit& unit = units.emplace_back(unit_of(layout.stages[stage].saved));
    if (job_.lockstep && !job_.lockstep->recomputed.empty()) {
      unit.is_recomputed = job_.lockstep->recomputed[stage];
    }
    const Rows rows =
        typical_rows(model_, layout, job_, static_cast<int32_t>(stage), layout.shape.step_tokens);
    const Work work = model_.blocks[stage]->work(rows).recompute;
    unit.recompute_seconds =
        hardware_.rates(job_.format.precision).seconds(work) / static_cast<double>(unit.bytes);
  }
  spread_evenly(units);
  return units;
}

// What is hot comes first. Weights move three or four times a step, and the
// rest twice. An adapter is small, and the frozen weights under it take the rank of optimizer
// state: they too move twice, though they are only read.
void Placer::rank_units(const Policy& policy) {
  const Layout& layout = plan_.layout;
  using Own = ParameterEntries;
  units_.clear();
  std::vector<bool> listed(layout.entries.size());
  const auto add = [&](std::optional<EntryId> id, ParameterId parameter = kNoParameter) {
    if (!id || listed[*id]) return;
    listed[*id] = true;
    Unit& unit = units_.emplace_back(unit_of({*id}));
    unit.parameter = parameter;
  };
  const auto add_all = [&](const std::vector<Unit>& more) {
    units_.insert(units_.end(), more.begin(), more.end());
  };
  const auto add_parameters = [&](auto Own::* kind,
                                  const std::function<bool(ParameterId)>& is_one) {
    std::vector<ParameterId> ids;
    for (ParameterId id = 0; id < std::ssize(layout.parameters); ++id) {
      if (layout.parameters[id].copies > 0 && is_one(id)) ids.push_back(id);
    }
    spread_evenly(ids);
    for (const ParameterId id : ids) add(layout.parameters[id].*kind, id);
  };
  const bool adapts = model_.parameters[0].is_frozen;
  const auto trained = [&](ParameterId id) { return layout.is_trained(id); };
  const std::vector<bool> is_idle = idle_parameters(layout);
  const auto in_bulk = [&](ParameterId id) {
    return !is_looked_up_[id] && !is_idle[id] && (adapts || trained(id));
  };
  const auto looked_up = [&](ParameterId id) -> bool { return is_looked_up_[id]; };
  EntryId Own::* const bulk = adapts ? &Own::weights : &Own::state;

  for (const std::optional<EntryId> id : hot_entries(layout)) add(id);
  for (Unit& unit : units_) unit.is_hot = true;
  // Narrow ones, such as routes.
  for (const Layout::StageEntries& stage : layout.stages) {
    for (const auto id : edges_of(stage, Edge::Life::kKept, model_.hidden - 1)) add(id);
  }
  add_parameters(&Own::weights, trained);
  if (!adapts) add_parameters(&Own::weights, [&](ParameterId id) { return !is_idle[id]; });
  add_parameters(&Own::gradient,
                 [&](ParameterId id) { return adapts ? trained(id) : looked_up(id); });
  if (adapts) add_parameters(&Own::state, trained);
  if (policy.priority == Priority::kEmbeddingState) add_parameters(bulk, looked_up);
  for (const Layout::StageEntries& stage : layout.stages | std::views::reverse) {
    add(stage.input);
    for (const auto id : edges_of(stage, Edge::Life::kKept)) add(id);
  }
  for (const Layout::BypassEntries& own : layout.bypasses) {
    add(own.value);
    add(own.gradient);
  }
  add_parameters(&Own::sink, trained);
  add_parameters(&Own::gradient, trained);
  std::vector<Unit> saved = saved_units();
  if (policy.spilled_share < 1) {
    std::ranges::stable_sort(saved, std::greater(), &Unit::recompute_seconds);
  }
  if (policy.priority != Priority::kState) add_all(saved);
  if (policy.priority != Priority::kEmbeddingState) add_parameters(bulk, looked_up);
  add_parameters(bulk, in_bulk);
  if (policy.priority == Priority::kState) add_all(saved);
  add_parameters(&Own::weights, [&](ParameterId id) -> bool { return is_idle[id]; });
  const auto rest = std::ranges::stable_partition(units_, [&](const Unit& unit) {
    return unit.bytes < kSmallEntryBytes && unit.parameter != kNoParameter;
  });
  for (Unit& unit : std::span(units_.begin(), rest.begin())) unit.is_hot = true;
  if (!hardware_.shares_memory()) rank_for_device(policy.residents);
}

void Placer::rank_for_device(Residents residents) {
  // The tiers of weights and gradients, of state, of inputs, and of inner activations.
  constexpr std::array<std::array<int, 4>, 4> kTiers = {
      {{1, 1, 2, 3}, {3, 3, 2, 1}, {3, 3, 1, 2}, {1, 4, 2, 3}}};
  const auto key_of = [&](const Unit* unit) -> std::pair<int, double> {
    const auto [weights, state, inputs, inner] = kTiers[static_cast<size_t>(residents)];
    if (unit->is_hot) return {0, 0};
    if (unit->parameter == kNoParameter) {
      return {unit->recompute_seconds > 0 ? inner : inputs, -unit->recompute_seconds};
    }
    const bool is_state = plan_.layout.purposes[unit->entries[0]] == Purpose::kOptimizer;
    return {is_state ? state : weights,
            spread_key(unit->parameter) - (is_looked_up_[unit->parameter] ? 1 : 0)};
  };
  std::vector<std::pair<std::pair<int, double>, Unit*>> order;
  order.reserve(units_.size());
  for (Unit& unit : units_) order.emplace_back(key_of(&unit), &unit);
  std::ranges::sort(order);
  for (size_t rank = 0; rank < order.size(); ++rank) order[rank].second->device_rank = rank;
}

const Plan& Placer::place(const Policy& policy, size_t on_device, size_t in_ram) {
  Layout& layout = plan_.layout;
  const bool shared = hardware_.shares_memory();
  const auto is_at_hand = [&](size_t index) {
    return shared ? index < in_ram : units_[index].device_rank < on_device;
  };
  double spill_bytes = 0;
  for (size_t i = 0; i < units_.size(); ++i) {
    if (is_at_hand(i) || units_[i].recompute_seconds == 0) continue;
    spill_bytes += policy.spilled_share * static_cast<double>(units_[i].bytes);
  }
  int64_t remote_bytes = policy.uses_remote ? hardware_.remote.memory_bytes : 0;
  const auto home_of = [&](size_t index) {
    const Unit& unit = units_[index];
    if (unit.is_recomputed == true) return Home::kNone;
    if (is_at_hand(index)) return shared ? Home::kRam : Home::kDevice;
    if (unit.recompute_seconds > 0 && !unit.is_recomputed.has_value()) {
      if (spill_bytes < static_cast<double>(unit.bytes) / 2) return Home::kNone;
      spill_bytes -= static_cast<double>(unit.bytes);
    }
    if (index < in_ram) return Home::kRam;
    if (unit.parameter != kNoParameter && !layout.is_trained(unit.parameter) &&
        model_.parameters[unit.parameter].can_stay_in_file(job_.format.precision)) {
      return Home::kFile;
    }
    return Home::kDisk;
  };
  for (size_t i = 0; i < units_.size(); ++i) {
    const Home home = home_of(i);
    int64_t bytes = 0;
    for (const EntryId id : units_[i].entries) {
      bytes += layout.entries[id].extent_bytes() * layout.copies[id];
    }
    const bool is_remote = home == Home::kDisk && bytes <= remote_bytes;
    if (is_remote) remote_bytes -= bytes;
    for (const EntryId id : units_[i].entries) {
      layout.entries[id].home = home;
      layout.remote[id] = is_remote;
    }
  }
  choose_update_sides(layout, policy);
  plan_.depths = policy.depths;
  plan_.slots = sizer_.size(layout, policy.depths);
  count_bytes();
  return plan_;
}

void Placer::count_bytes() {
  plan_.store = whole_footprint(plan_.layout, plan_.slots);
  plan_.feature_bytes = feature_bytes(model_, plan_.layout, job_);
  plan_.store.disk_bytes += plan_.feature_bytes;
  plan_.workspace_bytes =
      std::max(workspace_bytes(model_, plan_.layout), job_.lent.workspace_bytes);
  plan_.process_bytes = budgets_.baseline_bytes + job_.lent.process_bytes + job_.decoding_bytes +
                        growth_bytes(plan_.layout, hardware_.host.threads);
  plan_.driver_bytes =
      hardware_.device.reserved_bytes +
      (plan_.layout.shape.on_gpu ? gpu_growth_bytes(model_, plan_.layout.shape.step_tokens) : 0);
  // On a CPU the two workspaces are one.
  const int64_t on_device = hardware_.shares_memory() ? 0 : plan_.workspace_bytes;
  plan_.ram_bytes =
      plan_.process_bytes + plan_.store.ram_bytes +
      std::max(host_workspace_bytes(model_, plan_.layout), plan_.workspace_bytes - on_device);
  plan_.vram_bytes = plan_.driver_bytes + plan_.store.device_bytes + on_device;
}

}  // namespace headrace
