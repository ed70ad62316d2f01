#pragma once

#include <cmath>

#include "kernels/cpu/elementwise/activation.h"

namespace headrace::cpu::HEADRACE_ISA {

// Each row of the result belongs to one task, which takes its items in order.
inline void move_rows(const RowMoveArgs& args) {
  const int64_t cols = args.x.cols;
  const int64_t tasks =
      std::min<int64_t>(ceil_div(args.items, rows_per_task(cols)), thread_count());
  with_type(args.x.dtype, [&]<class From>(From) {
    with_type(args.out.dtype, [&]<class To>(To) {
      parallel_for(tasks, [&](int64_t task) {
        for (int64_t item = 0; item < args.items; ++item) {
          const int64_t row = args.scatter != nullptr ? args.scatter[item] : item;
          if (row % tasks != task) continue;
          const From* from =
              row_of<From>(args.x, args.gather != nullptr ? args.gather[item] : item);
          To* to = row_of<To>(args.out, row);
          const Vec scale(args.scales != nullptr ? args.scales[item] : 1);
          for_each_vector(cols, [&](int64_t at, int64_t count) {
            const Vec before = args.scatter != nullptr ? load(to + at, count) : Vec(0);
            store(to + at, fmadd(load(from + at, count), scale, before), count);
          });
        }
      });
    });
  });
}

inline void clamped_swiglu(const ActivationArgs& args, float slope, float limit) {
  const int64_t width = args.out.cols;
  for_each_activation_row(
      args, [=]<class T>(int64_t /*row*/, const T* x, T* out, const T* d_out, T* d_x) {
        for_each_vector(width, [&](int64_t at, int64_t count) {
          const int64_t low = std::min(2 * count, kLanes);
          const int64_t high = 2 * count - low;
          const auto [raw_gate, raw_up] = at::vec::deinterleave2(
              load(x + 2 * at, low), high > 0 ? load(x + 2 * at + kLanes, high) : Vec(0));
          const Vec gate = at::vec::clamp_max(raw_gate, Vec(limit));
          const Vec up = at::vec::clamp(raw_up, Vec(-limit), Vec(limit)) + Vec(1);
          const Vec open = sigmoid(gate * Vec(slope));
          const Vec gated = gate * open;
          if (d_out != nullptr) {
            const Vec d_y = load(d_out + at, count);
            const Vec d_gate = d_y * up * fmadd(gated * Vec(slope), Vec(1) - open, open);
            const auto [first, second] = at::vec::interleave2(
                d_gate & (raw_gate <= Vec(limit)), (d_y * gated) & (raw_up.abs() <= Vec(limit)));
            store(d_x + 2 * at, first, low);
            if (high > 0) store(d_x + 2 * at + kLanes, second, high);
          }
          store(out + at, gated * up, count);
        });
      });
}

inline void add_sinks(const SinkArgs& args) {
  const int64_t heads = args.lse.cols;
  const int64_t head_dim = args.out.cols / heads;
  with_type(args.out.dtype, [&]<class T>(T) {
    parallel_ranges(args.out.rows, rows_per_task(args.out.cols), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin * heads; index < end * heads; ++index) {
        const int64_t head = index % heads;
        float sink = 0;
        store(&sink, load(row_of<T>(args.sinks, 0) + head, 1), 1);
        float& lse = row_of<float>(args.lse, index / heads)[head];
        const float joint = std::max(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
        const Vec share(std::exp(lse - joint));
        lse = joint;
        T* out = row_of<T>(args.out, index / heads) + head * head_dim;
        for_each_vector(head_dim, [&](int64_t at, int64_t count) {
          store(out + at, load(out + at, count) * share, count);
        });
      }
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
