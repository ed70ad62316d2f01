#include "plan/hardware/ram_check.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/limits.h"
#include "base/sizes.h"
#include "base/system.h"
#include "plan/hardware/machine.h"

namespace headrace {
namespace {

std::atomic<int64_t> forgotten_peak_bytes{0};

}  // namespace

int64_t check_ram(int64_t more_bytes, std::optional<int64_t> ram_bytes) {
  malloc_trim(0);
  const int64_t held = resident_bytes();
  const int64_t peak = peak_resident_bytes();
  const int64_t least = std::max(held + more_bytes, peak > forgotten_peak_bytes ? peak : 0);
  if (ram_bytes && *ram_bytes < least) refuse_ram(least, *ram_bytes);
  const int64_t free_bytes = available_ram_bytes();
  if (more_bytes > free_bytes) refuse_ram(least, held + free_bytes);
  const int64_t room = ram_bytes ? std::min(*ram_bytes - held, free_bytes) : free_bytes / 8 * 7;
  return std::max<int64_t>(room - more_bytes, 0);
}

void forget_peak_ram() { forgotten_peak_bytes = peak_resident_bytes(); }

void refuse_ram(int64_t least_bytes, int64_t budget_bytes) {
  const Headroom headroom = tightest_headroom();
  const std::string obstacle =
      least_bytes - resident_bytes() > headroom.bytes
          ? fmt::format("\n  Raise {} first, which leaves less than that.", headroom.limit)
          : "";
  refuse("{} of RAM is too little for this run\n  The smallest budget that works is --ram {}MiB.{}",
         format_size(budget_bytes), advised_mib(least_bytes), obstacle);
}

}  // namespace headrace
