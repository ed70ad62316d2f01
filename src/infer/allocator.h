#pragma once

#include <functional>
#include <string_view>

#include "base/region.h"
#include "memory/entry.h"

namespace headrace {

// Where an engine gets its memory outside the Store: from the budgets, or from a trainer's runtime.
using Allocator = std::function<Region(Side side, int64_t bytes, std::string_view purpose)>;

}  // namespace headrace
