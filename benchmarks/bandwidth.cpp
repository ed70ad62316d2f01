// Prints the bytes a second at which all cores read a gigabyte of memory, in the best of several
// ways. It is built for this machine, and shares no loop with the engine.

#include <fmt/format.h>

#include <atomic>

#include "base/median.h"
#include "base/parallel.h"
#include "base/region.h"
#include "base/sizes.h"
#include "base/system.h"

namespace headrace {
namespace {

using Line [[gnu::vector_size(64)]] = uint64_t;

constexpr int64_t kTaskLines = 16 * kMiB / sizeof(Line);
std::atomic<uint64_t> sink;

// A negative distance fetches only as far as the second level of the cache.
double read_all(const Line* lines, int64_t streams, int64_t lines_ahead) {
  const double start_seconds = now_seconds();
  parallel_for(kGiB / sizeof(Line) / kTaskLines, [&](int64_t task) {
    // An odd distance, so that the streams do not share the sets of a cache.
    const int64_t length = kTaskLines / streams - 1;
    const Line* first = lines + task * kTaskLines;
    Line sum{};
    for (const Line* line = first; line < first + length; ++line) {
      for (int64_t stream = 0; stream < streams; ++stream) {
        if (lines_ahead > 0) __builtin_prefetch(line + stream * length + lines_ahead);
        if (lines_ahead < 0) __builtin_prefetch(line + stream * length - lines_ahead, 0, 2);
        sum ^= line[stream * length];
      }
    }
    for (int i = 0; i < 8; ++i) sink += sum[i];
  });
  return kGiB / (now_seconds() - start_seconds);
}

}  // namespace
}  // namespace headrace

int main() try {
  const headrace::Region memory = headrace::claim_host_memory(headrace::kGiB);
  std::fill_n(memory.get(), headrace::kGiB, std::byte{0x5a});
  double best = 0;
  for (const int64_t streams : {1, 2, 4, 8}) {
    for (const int64_t lines_ahead : {0, 24, -16, -64}) {
      best = std::max(best, headrace::median_of(std::array<int, 3>(), [&](int /*turn*/) {
                        return headrace::read_all(reinterpret_cast<headrace::Line*>(memory.get()),
                                                  streams, lines_ahead);
                      }));
    }
  }
  fmt::print("{:.0f}\n", best);
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
