#pragma once

#include "ops/tensor.h"

namespace headrace {

// Which values are dropped is a function of the key, the token's number and the column. So it is
// the same when it is computed again, on any device, and however tokens are split into calls.
struct Dropout {
  float rate = 0;
  uint64_t key = 0;
  int64_t first_token = 0;  // The number of a call's first row.
};

// out = x with some values as zeros + addend. The caller scales what is kept. Types may differ, and
// `out` may be either of the others.
void drop(const Dropout& dropout, const Tensor& x, const Tensor& out, const Tensor& addend = {});

}  // namespace headrace
