#include "plan/training/slots.h"

#include <algorithm>
#include <map>

#include "base/sizes.h"

namespace headrace {
namespace {

// A class of small slots gets about this much, so that it never holds up the cursor.
constexpr int64_t kSmallClassBytes = kMiB;
constexpr int64_t kMaxSmallSlots = 32;

// A class takes the sizes down to half of its own, so a slot is never half empty and there are few
// classes. The counts are those of the parts.
std::vector<SlotClass> make_classes(
    const std::map<int64_t, int64_t, std::greater<>>& parts_by_size) {
  std::vector<SlotClass> classes;
  for (const auto& [bytes, parts] : parts_by_size) {
    if (classes.empty() || 2 * bytes <= classes.back().bytes) classes.push_back({bytes, 0});
    classes.back().count += parts;
  }
  std::ranges::reverse(classes);
  return classes;
}

}  // namespace

SlotSizer::SlotSizer(std::vector<Demand> demands, std::vector<Purpose> purposes, bool shared_memory)
    : demands_(std::move(demands)), purposes_(std::move(purposes)), shared_memory_(shared_memory) {}

SlotSizer::SlotSizer(const Layout& layout, bool shared_memory)
    : purposes_(layout.purposes), shared_memory_(shared_memory) {
  for (ParameterId id = 0; id < std::ssize(layout.parameters); ++id) {
    if (layout.slices_of(id) > 0) demands_.push_back({layout.load_uses(id, 0)});
  }
  for (const StageCall& call : layout.frozen_calls) demands_.push_back({call.uses});
  // Every other schedule's groups are parts of these.
  Schedule schedule =
      pass_schedule(layout, {.backward = true, .pending = {.update = true, .save = true}});
  for (size_t i = 0; i < schedule.actions.size(); ++i) {
    const Action& action = schedule.actions[i];
    if (action.part > 0) continue;
    demands_.push_back({std::move(schedule.uses[i]),
                        !action.is_of_call() || layout.calls[action.subject].tiles.size() <= 1,
                        action.kind == Action::Kind::kUpdate ? action.subject : kNoParameter});
  }
}

Slots SlotSizer::size(const Layout& layout, const Depths& depths) {
  for (Demand& demand : demands_) {
    if (demand.updated == kNoParameter) continue;
    for (Use& use : demand.uses) use.side = layout.parameters[demand.updated].update_side;
  }
  return {size_side(layout.entries, depths, Side::kHost),
          size_side(layout.entries, depths, Side::kDevice)};
}

Slots SlotSizer::size(const std::vector<Entry>& entries, int64_t depth) const {
  return {size_side(entries, {depth}, Side::kHost), size_side(entries, {depth}, Side::kDevice)};
}

std::vector<SlotClass> SlotSizer::size_side(const std::vector<Entry>& entries, const Depths& depths,
                                            Side side) const {
  if (shared_memory_ && side == Side::kDevice) return {};
  const auto is_paged = [&](const Use& use) {
    return needs_slot(entries[use.entry].home, shared_memory_ ? Side::kHost : use.side, side);
  };
  std::vector<bool> seen(entries.size());
  std::map<int64_t, int64_t, std::greater<>> parts_by_size;
  for (const Demand& demand : demands_) {
    for (const Use& use : demand.uses) {
      if (!is_paged(use) || seen[use.entry]) continue;
      seen[use.entry] = true;
      parts_by_size[entries[use.entry].slot_bytes()] += entries[use.entry].max_parts;
    }
  }
  std::vector<SlotClass> classes = make_classes(parts_by_size);

  struct Need {
    int64_t least = 0;    // For any one action.
    int64_t tensors = 0;  // Of those, the ones that an action holds whole.
    int64_t slices = 0;   // To stream through.
  };
  std::vector<Need> needs(classes.size());
  std::vector<Need> own;
  std::vector<size_t> class_of(entries.size());
  for (size_t id = 0; id < entries.size(); ++id) {
    if (seen[id]) class_of[id] = slot_class_of(entries[id], classes);
  }
  for (const Demand& demand : demands_) {
    own.assign(classes.size(), {});
    for (const Use& use : demand.uses) {
      if (!is_paged(use)) continue;
      const size_t index = class_of[use.entry];
      Need& need = needs[index];
      need.least = std::max(need.least, ++own[index].least);
      if (purposes_[use.entry] == Purpose::kOptimizer) {
        need.slices = std::max(need.slices, depths.slices);
      } else if (purposes_[use.entry] == Purpose::kFile) {
        need.slices = std::max(need.slices, depths.actions);
      } else if (demand.repeats) {
        need.tensors = std::max(need.tensors, ++own[index].tensors);
      }
    }
  }
  for (size_t i = 0; i < classes.size(); ++i) {
    const Need& need = needs[i];
    const int64_t ahead = std::max(need.tensors * depths.actions + need.slices,
                                   std::min(kSmallClassBytes / classes[i].bytes, kMaxSmallSlots));
    classes[i].count =
        std::min(classes[i].count, std::max(need.least, depths.actions > 1 ? ahead : 0));
  }
  return classes;
}

}  // namespace headrace
