#pragma once

#include <cstdint>
#include <map>

#include "base/region.h"

namespace headrace {

// Hands out ranges of one region, each at the lowest address that fits, so that the same few pages
// are used again and again. Not thread-safe.
class Arena {
 public:
  // Every range starts on a multiple of `alignment`, and takes a multiple of it.
  Arena(Region region, int64_t bytes, int64_t alignment);

  // Throws Error if no gap is large enough.
  std::byte* allocate(int64_t bytes);
  void free(std::byte* data);

  // The end of the highest range that was ever handed out.
  int64_t high_water_bytes() const { return high_water_bytes_; }

 private:
  Region region_;
  int64_t bytes_;
  int64_t alignment_;
  int64_t high_water_bytes_ = 0;
  std::map<int64_t, int64_t> gaps_;  // Offset to length, as is the next.
  std::map<int64_t, int64_t> taken_;
};

}  // namespace headrace
