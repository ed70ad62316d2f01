#pragma once

#include "kernels/cuda/layout.h"

// Which thread copies which word of a row. Across PCIe a warp's loads become requests for 128-byte
// lines, and one that straddles a line costs two. So a row's threads start where its first line
// does, and those before the row's own start stay idle.
namespace headrace::cuda {

inline constexpr int64_t kRequestBytes = 128;
inline constexpr int64_t kWidestWord = 16;

struct RowCopyLayout {
  int64_t word_bytes = 1;
  int64_t row_threads = 0;
  bool follows_lines = false;  // Shorter rows share a warp instead.
};

inline RowCopyLayout layout_of(const RowCopyArgs& args) {
  const uint64_t source = reinterpret_cast<uintptr_t>(args.from) | args.from_stride_bytes;
  const uint64_t all = source | reinterpret_cast<uintptr_t>(args.to) | args.to_stride_bytes |
                       args.row_bytes | kWidestWord;
  const auto word_bytes = static_cast<int64_t>(all & -all);
  if (args.row_bytes < kRequestBytes) return {word_bytes, args.row_bytes / word_bytes};
  const uint64_t lines = source | kRequestBytes;
  const int64_t most_skew = kRequestBytes - static_cast<int64_t>(lines & -lines);
  const int64_t most_lines = groups_of(most_skew + args.row_bytes, kRequestBytes);
  return {word_bytes, most_lines * kRequestBytes / word_bytes, true};
}

// The byte of its row at which a thread's word starts, or -1 if it has none.
HEADRACE_ANYWHERE int64_t word_of(const RowCopyLayout& layout, int64_t thread,
                                  uintptr_t row_address, int64_t row_bytes) {
  const auto skew = static_cast<int64_t>(layout.follows_lines ? row_address % kRequestBytes : 0);
  const int64_t at = thread % layout.row_threads * layout.word_bytes - skew;
  return at >= 0 && at < row_bytes ? at : -1;
}

}  // namespace headrace::cuda
