#include "plan/slots.h"

#include <algorithm>
#include <map>
#include <set>

namespace headrace {
namespace {

std::vector<SlotClass> size_side(const std::vector<Entry>& entries,
                                 std::span<const Schedule> schedules, bool shared_memory,
                                 int64_t depth, Side side) {
  const auto for_each_group = [&](const auto& body) {
    std::vector<EntryId> paged;
    for (const Schedule& schedule : schedules) {
      for (const std::vector<Use>& group : schedule.uses) {
        paged.clear();
        for (const Use& use : group) {
          if (needs_slot(entries[use.entry].home, shared_memory ? Side::kHost : use.side, side)) {
            paged.push_back(use.entry);
          }
        }
        body(paged);
      }
    }
  };
  std::set<EntryId> paged_entries;
  for_each_group(
      [&](const std::vector<EntryId>& paged) { paged_entries.insert(paged.begin(), paged.end()); });
  std::map<int64_t, int64_t, std::greater<>> parts_by_size;
  for (const EntryId id : paged_entries) {
    parts_by_size[entries[id].slot_bytes()] += entries[id].max_parts;
  }

  // A class takes the sizes down to half of its own, so a slot is never half empty and there are
  // few classes. For now the count is that of the parts.
  std::vector<SlotClass> classes;
  for (const auto& [bytes, parts] : parts_by_size) {
    if (classes.empty() || 2 * bytes <= classes.back().bytes) classes.push_back({bytes, 0});
    classes.back().count += parts;
  }
  std::ranges::reverse(classes);

  std::vector<int64_t> most(classes.size());
  for_each_group([&](const std::vector<EntryId>& paged) {
    std::vector<int64_t> needed(classes.size());
    for (const EntryId id : paged) {
      const auto index =
          std::ranges::lower_bound(classes, entries[id].slot_bytes(), {}, &SlotClass::bytes) -
          classes.begin();
      most[index] = std::max(most[index], ++needed[index]);
    }
  });
  for (size_t i = 0; i < classes.size(); ++i) {
    classes[i].count = std::min(classes[i].count, most[i] * depth);
  }
  return classes;
}

}  // namespace

Slots size_slots(const std::vector<Entry>& entries, std::span<const Schedule> schedules,
                 bool shared_memory, int64_t depth) {
  return {size_side(entries, schedules, shared_memory, depth, Side::kHost),
          size_side(entries, schedules, shared_memory, depth, Side::kDevice)};
}

}  // namespace headrace
