#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

// For each item i, row picks[i] of `from` replaces row places[i] of `to`. Absent indices are i.
struct RowCopyArgs {
  const std::byte* from = nullptr;  // For a GPU, it may be page-locked memory of the host.
  int64_t from_stride_bytes = 0;
  std::byte* to = nullptr;
  int64_t to_stride_bytes = 0;
  int64_t row_bytes = 0;
  int64_t items = 0;
  const int64_t* picks = nullptr;
  const int64_t* places = nullptr;  // No two are the same.
};

}  // namespace headrace
