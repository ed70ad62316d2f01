#pragma once

#include "plan/schedule.h"

namespace headrace {

// The slots with which the pager can hold `depth` times what any one task needs, and never more of
// a class than there are parts to fill them. With a depth of 1 nothing is read ahead.
Slots size_slots(const std::vector<Entry>& entries, std::span<const Schedule> schedules,
                 bool shared_memory, int64_t depth);

}  // namespace headrace
