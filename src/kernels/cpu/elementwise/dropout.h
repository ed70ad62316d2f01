#pragma once

#include "kernels/cpu/elementwise/noise.h"

namespace headrace::cpu::HEADRACE_ISA {

template <class In, class Out, class Addend>
void dropout_row(const DropoutArgs& args, int64_t row) {
  const In* x = row_of<In>(args.x, row);
  const Addend* addend = args.addend.data != nullptr ? row_of<Addend>(args.addend, row) : nullptr;
  Out* out = row_of<Out>(args.out, row);
  const int64_t first = row * args.x.cols;
  const IntVec highest_dropped(args.threshold - 1);
  for_each_vector(args.x.cols, [&](int64_t at, int64_t count) {
    const IntVec is_kept = (highest_dropped - high_half(noise(first + at, args.key))) >> IntVec(31);
    const Vec kept = as_floats(as_bits(load(x + at, count)) & is_kept);
    store(out + at, addend != nullptr ? kept + load(addend + at, count) : kept, count);
  });
}

inline void dropout(const DropoutArgs& args) {
  const auto run_row = with_type(args.x.dtype, [&]<class In>(In) {
    return with_type(args.out.dtype, [&]<class Out>(Out) {
      return with_type(args.addend.dtype,
                       []<class Addend>(Addend) { return &dropout_row<In, Out, Addend>; });
    });
  });
  parallel_ranges(args.x.rows, rows_per_task(args.x.cols), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) run_row(args, row);
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
