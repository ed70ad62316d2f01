#pragma once

#include "ops/tensor.h"

namespace headrace {

// For each item i, row picks[i] of `from` replaces row places[i] of `to`. Both are matrices of any
// one type. The indices are int64, and an absent one is i. No place may come twice. Only indices on
// the host are checked.
//
// On a GPU, `from` may be a view of page-locked memory, which is then read across the link.
void copy_rows(const Tensor& from, const Tensor& picks, const Tensor& to,
               const Tensor& places = {});

}  // namespace headrace
