#pragma once

#include "kernels/cpu/simd.h"

namespace headrace::cpu::HEADRACE_ISA {

// The processor follows a longer row by itself.
HEADRACE_INLINE void prefetch_row(const void* row, int64_t bytes) {
  constexpr int64_t kMostBytes = 512;
  for (int64_t at = 0; at < std::min(bytes, kMostBytes); at += kLineBytes) {
    __builtin_prefetch(static_cast<const char*>(row) + at);
  }
}

// `Bytes` is 0 for rows of any size.
template <int64_t Bytes>
void copy_some_rows(const RowCopyArgs args, int64_t begin, int64_t end) {
  constexpr int64_t kAhead = 12;
  const int64_t bytes = Bytes != 0 ? Bytes : args.row_bytes;
  for (int64_t item = begin; item < end; ++item) {
    if (args.picks != nullptr && item + kAhead < args.items) {
      prefetch_row(args.from + args.picks[item + kAhead] * args.from_stride_bytes, bytes);
    }
    const int64_t pick = args.picks != nullptr ? args.picks[item] : item;
    const int64_t place = args.places != nullptr ? args.places[item] : item;
    std::memcpy(args.to + place * args.to_stride_bytes, args.from + pick * args.from_stride_bytes,
                bytes);
  }
}

inline void copy_rows(const RowCopyArgs& args) {
  auto* copy = copy_some_rows<0>;
  if (args.row_bytes == 4) copy = copy_some_rows<4>;
  if (args.row_bytes == 8) copy = copy_some_rows<8>;
  parallel_ranges(args.items, ceil_div(64 * kKiB, args.row_bytes + kLineBytes),
                  [&](int64_t begin, int64_t end) { copy(args, begin, end); });
}

}  // namespace headrace::cpu::HEADRACE_ISA
