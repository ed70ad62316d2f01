#pragma once

#include <cstdint>
#include <numeric>

namespace headrace {

// The last value before `high` that passes. It takes `low` to pass and `high` to fail, untried.
int64_t bisect(int64_t low, int64_t high, const auto& passes) {
  while (high - low > 1) {
    const int64_t middle = std::midpoint(low, high);
    (passes(middle) ? low : high) = middle;
  }
  return low;
}

// The same where `high` may pass too.
int64_t largest_where(int64_t low, int64_t high, const auto& passes) {
  return passes(high) ? high : bisect(low, high, passes);
}

}  // namespace headrace
