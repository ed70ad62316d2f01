#pragma once

#include <cstdint>

#include "base/region.h"

namespace headrace {

// Host memory that never moves, of which only a first part of unknown size will be used.
//
// An rlimit counts what is mapped, touched or not. So under one, this maps only what it has grown
// to, at an address with nothing after it. Not thread-safe.
class GrowingRegion {
 public:
  explicit GrowingRegion(int64_t most_bytes);

  const Region& region() const { return region_; }

  // Makes the first `bytes` usable, up to `most_bytes`. Throws Error if the system refuses.
  void grow_to(int64_t bytes);

 private:
  Region region_;
  std::shared_ptr<int64_t> mapped_bytes_;  // The region's deleter reads it.
};

}  // namespace headrace
