#include "plan/serving/expert_cache.h"

#include <cmath>
#include <map>

namespace headrace {
namespace {

std::vector<SlotClass> classes_with_experts(const ServingPlan& plan, Side use_side, Side side) {
  struct Size {
    int64_t in_all = 0;
    int64_t in_one = 0;  // The most of any expert.
  };
  std::map<int64_t, Size> sizes;
  std::vector<int64_t> own;
  for (const StageCall& call : plan.calls) {
    if (call.kind != Call::Kind::kExperts) continue;
    own.clear();
    for (const Use& use : call.uses) {
      const Entry& entry = plan.entries[use.entry];
      if (!needs_slot(entry.home, use_side, side)) continue;
      Size& size = sizes[own.emplace_back(entry.slot_bytes())];
      size = {size.in_all + 1, std::max(size.in_one, std::ranges::count(own, own.back()))};
    }
  }
  const std::vector<SlotClass>& common = plan.common_slots[static_cast<size_t>(side)];
  std::map<int64_t, int64_t> counts;
  for (const SlotClass& group : common) counts[group.bytes] = group.count;
  for (const auto& [bytes, size] : sizes) {
    // A new class takes over the smaller entries of the class above it.
    const auto above = std::ranges::lower_bound(common, bytes, {}, &SlotClass::bytes);
    counts[bytes] =
        (above != common.end() ? above->count : 0) +
        std::min(size.in_all, size.in_one * plan.cached_experts[static_cast<size_t>(side)]);
  }
  std::vector<SlotClass> classes;
  classes.reserve(counts.size());
  for (const auto& [bytes, count] : counts) classes.push_back({bytes, count});
  return classes;
}

}  // namespace

int64_t count_experts(const ServingPlan& plan) {
  return std::ranges::count(plan.calls, Call::Kind::kExperts, &Call::kind);
}

bool reads_experts(const ServingPlan& plan) {
  const auto is_on_disk = [&](const Use& use) { return !is_memory(plan.entries[use.entry].home); };
  return std::ranges::any_of(plan.calls, [&](const StageCall& call) {
    return call.kind == Call::Kind::kExperts && std::ranges::any_of(call.uses, is_on_disk);
  });
}

int64_t expert_bookkeeping_bytes(const ServingPlan& plan) {
  constexpr int64_t kTensorBytes = 1536;
  return kTensorBytes * std::ranges::count_if(plan.roles, &ServingPlan::Role::is_expert);
}

Slots slots_with_experts(const ServingPlan& plan, bool shared_memory) {
  const Side use_side = shared_memory ? Side::kHost : Side::kDevice;
  return {classes_with_experts(plan, use_side, Side::kHost),
          classes_with_experts(plan, use_side, Side::kDevice)};
}

Footprint expected_expert_bytes(const ServingPlan& plan, const Model& model,
                                const StageCall& router, int64_t tokens) {
  if (router.kind != Call::Kind::kRoute) return {};
  const RouterShape shape = model.stage(router.stage).router().value();
  const double passed_over = 1 - static_cast<double>(shape.chosen) / shape.experts;
  const double used = shape.experts * (1 - std::pow(passed_over, tokens));
  const auto share_in = [&, all = static_cast<double>(count_experts(plan))](Side side) {
    return std::min(static_cast<double>(plan.cached_experts[static_cast<size_t>(side)]) / all, 1.0);
  };
  Footprint bytes;
  for (const Use& use : plan.experts_of(router)[0].uses) {
    const Entry& entry = plan.entries[use.entry];
    const double cached_on_device = plan.vram_bytes > 0 ? share_in(Side::kDevice) : 0;
    const double on_device = entry.home == Home::kDevice ? 1 : cached_on_device;
    const double in_memory = is_memory(entry.home) ? 1 : std::max(on_device, share_in(Side::kHost));
    const auto add = [&](Home home, double share) {
      bytes.add(home, std::llround(used * share * static_cast<double>(entry.bytes)));
    };
    add(Home::kDevice, on_device);
    add(Home::kRam, in_memory - on_device);
    add(Home::kDisk, 1 - in_memory);
  }
  return bytes;
}

}  // namespace headrace
