#include "base/random.h"

#include <bit>
#include <utility>

namespace headrace {
namespace {

// The output function of SplitMix64.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace

uint64_t random_bits(uint64_t seed, uint64_t index) {
  return mix(mix(seed) + (index + 1) * 0x9e3779b97f4a7c15);
}

// A Feistel network permutes the next even power of two. Applying it again until the value falls
// below `count` restricts it to a permutation of [0, count).
int64_t permute(int64_t index, int64_t count, uint64_t seed) {
  constexpr uint64_t kRounds = 8;
  const auto half_bits = (std::bit_width(static_cast<uint64_t>(count)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t low = value & mask;
      const uint64_t noise = random_bits(seed, low * kRounds + round) & mask;
      value = (low << half_bits) | ((value >> half_bits) ^ noise);
    }
  } while (std::cmp_greater_equal(value, count));
  return static_cast<int64_t>(value);
}

}  // namespace headrace
