#pragma once

#include <cstdint>

namespace headrace {

// 64 random bits as a pure function of (seed, index), so that any draw can be replayed.
uint64_t random_bits(uint64_t seed, uint64_t index);

// Element `index` of a seeded permutation of [0, count), in constant memory.
int64_t permute(int64_t index, int64_t count, uint64_t seed);

}  // namespace headrace
