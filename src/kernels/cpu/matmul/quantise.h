#pragma once

#include "kernels/cpu/matmul/grouped_codes.h"

// From values to codes and back. A lane is one output, so no step crosses lanes.
namespace headrace::cpu::HEADRACE_ISA {

// By their bits, so that a NaN wins.
HEADRACE_INLINE IntVec larger_size(IntVec size, Vec values) {
  return at::vec::maximum(size, as_bits(values.abs()));
}

HEADRACE_INLINE float largest_size(IntVec sizes) {
  return at::vec::vec_reduce_all<float>(
      [](Vec a, Vec b) { return as_floats(at::vec::maximum(as_bits(a), as_bits(b))); },
      as_floats(sizes));
}

// kLanes outputs of a slab.
template <WeightFormat Format>
void quantise_lanes(const Vec* values, uint8_t* to) {
  const Vec lowest(lowest_value(Format));
  const Vec highest(largest_value(Format));
  Words lines[17] = {};
  for (int64_t group = 0; group < 2; ++group) {
    const Vec* own = values + group * kGroupDepth;
    IntVec largest(0);
    for (int64_t i = 0; i < kGroupDepth; ++i) largest = larger_size(largest, own[i]);
    const Vec scale = Codec<Format>::scale_of(own, as_floats(largest));
    const Vec inverse = inverse_of(scale);
    lines[0] |= same_bits<Words>(scale) >> 16 << (16 * group);
    for (int64_t i = group * kGroupDepth; i < (group + 1) * kGroupDepth; ++i) {
      const Vec value = at::vec::clamp(values[i] * inverse, lowest, highest);
      lines[1 + i / 4] |= Codec<Format>::code_of(value) << (i % 4 * 8);
    }
  }
  if constexpr (constexpr Folding kFold(Format); kFold.folded > 0) {
    constexpr uint32_t kTops = (0xffU >> kFold.bits << kFold.bits) * 0x01010101U;
    for (int i = 0; i < kFold.stored; ++i) {
      const Words folded = lines[1 + kFold.stored + i % kFold.folded];
      lines[1 + i] |= (folded << (kFold.bits - i / kFold.folded * kFold.spare_bits)) & kTops;
    }
  }
  for (int64_t i = 0; i * kLineBytes < slab_bytes(Format); ++i) {
    store_words(to + i * kLineBytes, lines[i]);
  }
}

// `b` is the transpose of the weights, with either stride 1.
inline void quantise(const Matrix& b, const QuantisedMatrix& weights) {
  void (*quantise_slab)(const Vec*, uint8_t*) = nullptr;
  with_format<Storage::kSlabs>(
      weights.format, [&]<WeightFormat Format>() { quantise_slab = quantise_lanes<Format>; });
  with_type(b.dtype, [&]<class T>(T) {
    parallel_ranges(b.cols, kPanelColumns, [&](int64_t row, int64_t /*end*/) {
      uint8_t* to = weights.data + quantised_bytes(weights.format, row, b.rows);
      for (int64_t first = 0; first < b.rows; first += kSlabDepth) {
        alignas(64) T panel[kSlabDepth * kPanelColumns] = {};
        pack_panel(b, row, first, std::min(kSlabDepth, b.rows - first), panel);
        for (int64_t lane = 0; lane < kPanelColumns; lane += kLanes) {
          Vec values[kSlabDepth];
          for (int64_t i = 0; i < kSlabDepth; ++i) {
            values[i] = Vec::loadu(reinterpret_cast<float*>(panel) +
                                   i / kValuesPerWord<T> * kPanelColumns + lane);
            if constexpr (kValuesPerWord<T> == 2) values[i] = half_of(values[i], i % 2);
          }
          quantise_slab(values, to + lane * 4);
        }
        to += slab_bytes(weights.format);
      }
    });
  });
}

template <WeightFormat Format, class T>
void widen_panel(const WidenArgs& args, int64_t row, int64_t rows) {
  const QuantisedMatrix& weights = args.weights;
  const Vec unit(unit_of(Format));
  const IntVec offset(offset_of(Format));
  for (int64_t first = 0; first < weights.cols; first += kSlabDepth) {
    alignas(64) uint8_t slab[kExpandedSlabBytes];
    alignas(64) uint8_t turned[kPanelColumns * kSlabDepth];
    expand<Format>(weights, row, first / kSlabDepth, 1, slab);
    for (int64_t line = 0; line < 16; line += kLanes) {
      for (int64_t lane = 0; lane < kPanelColumns; lane += kLanes) {
        transpose_words(slab + (1 + line) * kLineBytes + lane * 4, kPanelColumns,
                        turned + lane * kSlabDepth + line * 4, 16);
      }
    }
    for (int64_t r = 0; r < rows; ++r) {
      T* to = row_of<T>(args.out, row + r) + first;
      const Vec scales(reinterpret_cast<float*>(slab)[r]);
      for_each_vector(std::min(kSlabDepth, weights.cols - first), [&](int64_t at, int64_t count) {
        const Vec units =
            at::vec::convert<float>(load_bytes(turned + r * kSlabDepth + at) - offset);
        store(to + at, units * unit * half_of(scales, at / kGroupDepth), count);
      });
    }
  }
}

template <WeightFormat Format, class T>
void widen_row(const WidenArgs& args, int64_t row) {
  for_each_vector(args.out.cols, [&](int64_t at, int64_t count) {
    float values[kLanes] = {};
    for (int64_t i = 0; i < count; ++i) {
      const auto [units, scale_bits] = weight_at<Format>(args.weights, args.rows[row], at + i);
      values[i] =
          static_cast<float>(units) * unit_of(Format) * std::bit_cast<float>(scale_bits << 16);
    }
    store(row_of<T>(args.out, row) + at, Vec::loadu(values), count);
  });
}

inline void widen(const WidenArgs& args) {
  with_type(args.out.dtype, [&]<class T>(T) {
    if (is_grouped(args.weights.format)) widen_groups<T>(args.weights, args.out);
    with_format<Storage::kSlabs, Storage::kRows>(args.weights.format, [&]<WeightFormat Format>() {
      parallel_ranges(args.out.rows, kPanelColumns, [&](int64_t begin, int64_t end) {
        if (args.rows == nullptr) return widen_panel<Format, T>(args, begin, end - begin);
        for (int64_t row = begin; row < end; ++row) widen_row<Format, T>(args, row);
      });
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
