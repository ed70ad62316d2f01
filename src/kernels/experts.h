#pragma once

#include "kernels/matrix.h"

// The arguments of the kernels that only models with experts use.
namespace headrace {

// For each item i, row gather[i] of x times scales[i] is added to row scatter[i] of out. Without
// `gather` the row is i, and without `scatter` it replaces row i.
struct RowMoveArgs {
  Matrix x;
  Matrix out;
  int64_t items = 0;
  const int64_t* gather = nullptr;
  const int64_t* scatter = nullptr;
  const float* scales = nullptr;
};

struct SinkArgs {
  Matrix out;    // [tokens, heads * head_dim]
  Matrix lse;    // fp32 [tokens, heads]
  Matrix sinks;  // [1, heads], of out's type.
};

}  // namespace headrace
