#pragma once

#include "kernels/cuda/access.h"
#include "kernels/cuda/row_layout.h"

namespace headrace::cuda {

template <class Word>
__global__ void __launch_bounds__(kThreads)
    copy_rows_kernel(RowCopyArgs args, RowCopyLayout layout) {
  const int64_t item = this_thread() / layout.row_threads;
  if (item >= args.items) return;
  const std::byte* from =
      args.from + (args.picks != nullptr ? args.picks[item] : item) * args.from_stride_bytes;
  const int64_t at =
      word_of(layout, this_thread(), reinterpret_cast<uintptr_t>(from), args.row_bytes);
  if (at < 0) return;
  std::byte* to =
      args.to + (args.places != nullptr ? args.places[item] : item) * args.to_stride_bytes;
  *reinterpret_cast<Word*>(to + at) = *reinterpret_cast<const Word*>(from + at);
}

inline void copy_rows(const RowCopyArgs& args) {
  const RowCopyLayout layout = layout_of(args);
  auto* kernel = copy_rows_kernel<RunOf<uint16_t>>;
  static_assert(sizeof(RunOf<uint16_t>) == kWidestWord);
  if (layout.word_bytes == 8) kernel = copy_rows_kernel<uint64_t>;
  if (layout.word_bytes == 4) kernel = copy_rows_kernel<uint32_t>;
  if (layout.word_bytes == 2) kernel = copy_rows_kernel<uint16_t>;
  if (layout.word_bytes == 1) kernel = copy_rows_kernel<uint8_t>;
  launch(kernel, groups_of(args.items * layout.row_threads, kThreads), args, layout);
}

}  // namespace headrace::cuda
