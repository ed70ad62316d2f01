#pragma once

#include "kernels/matrix.h"
#include "kernels/panels.h"

// The arguments of attention over the KV cache.
namespace headrace {

// Where a token stands in the KV cache.
struct PagedRow {
  int32_t table = 0;  // Where its sequence's blocks start in the tables.
  int32_t position = 0;
  int32_t block = 0;  // That its key and value go to, or -1.
  int32_t ahead = 0;  // How many later keys it sees, where attention looks ahead.
};

// The first tokens of one block are copied to another, which has none yet. Later ones may come too.
struct PartialBlockCopy {
  int32_t from = 0;
  int32_t to = 0;
  int32_t tokens = 0;
};

inline constexpr int64_t kGpuPagedHeadDim = 256;

// The rows of a sequence are neighbours, in the order of their positions.
struct PagedArgs {
  Matrix q, k, v, out;  // As for attention.
  Matrix blocks;        // One layer of the cache, with a row for each block.
  const PagedRow* rows = nullptr;
  const int32_t* tables = nullptr;
  int64_t head_dim = 0;
  int64_t window = 0;
  float scale = 1;
  Matrix lse = {};  // As for attention, or absent.
  // In the order of the rows that go on from them. A block lends what earlier rows have stored or
  // borrowed.
  const PartialBlockCopy* copies = nullptr;
  int64_t copy_count = 0;
  bool looks_ahead = false;
  bool is_int8 = false;  // The blocks are of ByteHeads, whatever their type says.
  // On a GPU: among how many tasks a row's keys are shared, and their scratch memory.
  int64_t splits = 1;
  float* partials = nullptr;  // [tokens, heads, splits, head_dim + 2]
};

}  // namespace headrace
