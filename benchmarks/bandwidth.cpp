// Finds the best of several ways for all cores to read a gigabyte of memory. Then, for each line of
// its input, it reads that way and prints the bytes a second. It is built for this machine, and
// shares no loop with the engine.

#include <fmt/format.h>

#include <algorithm>
#include <atomic>

#include "base/parallel.h"
#include "base/region.h"
#include "base/sizes.h"
#include "base/system.h"

namespace headrace {
namespace {

// A vector that is wider than the registers would go through the stack.
using Register [[gnu::vector_size(__BIGGEST_ALIGNMENT__)]] = uint64_t;

struct Line {
  Register parts[64 / sizeof(Register)];
};

constexpr int64_t kTaskLines = 16 * kMiB / sizeof(Line);
std::atomic<uint64_t> sink;

// Returns the seconds. `Locality` is that of __builtin_prefetch.
template <int Locality>
double read_all(const Line* lines, int64_t streams, int64_t lines_ahead) {
  const double start_seconds = now_seconds();
  parallel_for(kGiB / sizeof(Line) / kTaskLines, [&](int64_t task) {
    // An odd distance, so that the streams do not share the sets of a cache.
    const int64_t length = kTaskLines / streams - 1;
    const Line* first = lines + task * kTaskLines;
    Register sum{};
    for (const Line* line = first; line < first + length; ++line) {
      for (int64_t stream = 0; stream < streams; ++stream) {
        if (lines_ahead > 0) __builtin_prefetch(line + stream * length + lines_ahead, 0, Locality);
#pragma GCC unroll 4
        for (const Register& part : line[stream * length].parts) sum ^= part;
      }
    }
    for (size_t i = 0; i < sizeof(sum) / 8; ++i) sink += sum[i];
  });
  return now_seconds() - start_seconds;
}

constexpr std::array kFetches = {std::pair{&read_all<3>, 0}, std::pair{&read_all<3>, 24},
                                 std::pair{&read_all<2>, 16}, std::pair{&read_all<2>, 64},
                                 std::pair{&read_all<0>, 8}};

double read_by(size_t way, const Line* lines) {
  const auto [read, lines_ahead] = kFetches[way / 4];
  return read(lines, 1 << (way % 4), lines_ahead);
}

// A shared machine has spells at far above its usual rate, so the ways take many short turns.
size_t best_way(const Line* lines) {
  std::array<double, 4 * kFetches.size()> seconds{};
  for (size_t turn = 0; turn < 16 * seconds.size(); ++turn) {
    seconds[turn % seconds.size()] += read_by(turn % seconds.size(), lines);
  }
  return std::ranges::min_element(seconds) - seconds.begin();
}

}  // namespace
}  // namespace headrace

int main() try {
  const headrace::Region memory = headrace::claim_host_memory(headrace::kGiB);
  std::fill_n(memory.get(), headrace::kGiB, std::byte{0x5a});
  const auto* lines = reinterpret_cast<const headrace::Line*>(memory.get());
  const size_t way = headrace::best_way(lines);
  while (std::getchar() != EOF) {
    constexpr int kReads = 8;
    double seconds = 0;
    for (int i = 0; i < kReads; ++i) seconds += headrace::read_by(way, lines);
    fmt::print("{:.0f}\n", kReads * headrace::kGiB / seconds);
    std::fflush(stdout);
  }
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
