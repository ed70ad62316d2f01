#pragma once

#include "base/dtype.h"

namespace headrace {

// A strided view, with strides in elements. A null `data` marks an absent argument. Unless stated,
// `col_stride` is 1 and the type is fp32 or bf16.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;
};

}  // namespace headrace
