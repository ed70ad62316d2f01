#include "memory/arena.h"

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {

Arena::Arena(Region region, int64_t bytes, int64_t alignment)
    : region_(std::move(region)), bytes_(bytes), alignment_(alignment), gaps_{{0, bytes}} {}

std::byte* Arena::allocate(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), alignment_);
  const auto gap = std::ranges::find_if(gaps_, [&](auto& range) { return range.second >= bytes; });
  if (gap == gaps_.end()) {
    fail("out of memory: no room for {} more in an arena of {}", format_size(bytes),
         format_size(bytes_));
  }
  const auto [offset, length] = *gap;
  gaps_.erase(gap);
  if (length > bytes) gaps_[offset + bytes] = length - bytes;
  taken_[offset] = bytes;
  high_water_bytes_ = std::max(high_water_bytes_, offset + bytes);
  return region_.get() + offset;
}

void Arena::free(std::byte* data) {
  auto range = taken_.extract(data - region_.get());
  HEADRACE_CHECK(!range.empty(), "Arena::free: not a range of this arena");
  if (const auto after = gaps_.extract(range.key() + range.mapped())) {
    range.mapped() += after.mapped();
  }
  const auto gap = gaps_.insert(std::move(range)).position;
  if (gap == gaps_.begin()) return;
  if (const auto before = std::prev(gap); before->first + before->second == gap->first) {
    before->second += gap->second;
    gaps_.erase(gap);
  }
}

}  // namespace headrace
