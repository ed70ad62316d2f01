#pragma once

#include "kernels/cpu/matmul/codes.h"

// From values to codes and back. A lane is one output, so no step crosses lanes.
namespace headrace::cpu::HEADRACE_ISA {

// By their bits, so that a NaN wins.
HEADRACE_INLINE IntVec larger_size(IntVec size, Vec values) {
  return at::vec::maximum(size, as_bits(values.abs()));
}

template <WeightFormat Format>
class GroupCoder {
 public:
  // FP6's steps double at 2 and at 4, so the scale that just fits the largest value is seldom the
  // one with the least squared error.
  explicit GroupCoder(const Vec* values) {
    IntVec largest(0);
    for (int64_t i = 0; i < kGroupDepth; ++i) largest = larger_size(largest, values[i]);
    const auto scale_for = [&](float top) {
      return as_floats((as_bits(as_floats(largest) / Vec(top)) + IntVec(0x8000)) &
                       IntVec(-0x10000));
    };
    scale_ = scale_for(kLargest);
    Vec least(INFINITY);
    for (int trial = 0; kIsFloat && trial < 8; ++trial) {
      const float top = 7.625F - 0.25F * static_cast<float>(trial);
      const Vec scale = scale_for(top);
      const Vec inverse = inverse_of(scale);
      Vec error(0);
      for (int64_t i = 0; i < kGroupDepth; ++i) {
        const Vec size = values[i].abs() * inverse;
        const Vec shifter = shifter_for(size);
        const Vec miss = (at::vec::clamp_max(size, Vec(kLargest)) + shifter - shifter) - size;
        error = fmadd(miss, miss, error);
      }
      error = error / Vec(top * top);
      scale_ = Vec::blendv(scale_, scale, error < least);
      least = at::vec::clamp_max(least, error);
    }
    inverse_ = inverse_of(scale_);
  }

  Words scale_bits() const { return same_bits<Words>(scale_) >> 16; }

  Words code_of(Vec value) const {
    const Vec units = at::vec::clamp(value * inverse_, Vec(-kLargest), Vec(kLargest));
    if constexpr (!kIsFloat) return same_bits<Words>(units + Vec(0x1p23F + 128)) & 0xff;
    const auto shifter = same_bits<Words>(shifter_for(units.abs()));
    const Words steps = same_bits<Words>(units.abs() + same_bits<Vec>(shifter)) - shifter;
    const Words exponent = (shifter >> 23) - (127 + 20);
    return ((steps + exponent * 8) & 31) | (same_bits<Words>(units) >> 31 << 5);
  }

 private:
  static constexpr bool kIsFloat = Format == WeightFormat::kFp6;
  static constexpr float kLargest = kIsFloat ? 7.5F : 127;

  static Vec inverse_of(Vec scale) { return (Vec(1) / scale) & (scale > Vec(0)); }

  // Adding this rounds a size to three bits of fraction, and one below 1 to eighths.
  static Vec shifter_for(Vec size) {
    const Vec bounded = at::vec::clamp(size, Vec(1), Vec(kLargest));
    return as_floats((as_bits(bounded) & IntVec(0x7f800000)) + IntVec(20 << 23));
  }

  Vec scale_;
  Vec inverse_;
};

// kLanes outputs of a slab.
template <WeightFormat Format>
void quantise_lanes(const Vec* values, uint8_t* to) {
  Words lines[17] = {};
  for (int64_t group = 0; group < 2; ++group) {
    const GroupCoder<Format> coder(values + group * kGroupDepth);
    lines[0] |= coder.scale_bits() << (16 * group);
    for (int64_t i = group * kGroupDepth; i < (group + 1) * kGroupDepth; ++i) {
      lines[1 + i / 4] |= coder.code_of(values[i]) << (i % 4 * 8);
    }
  }
  for (int64_t i = 0; Format == WeightFormat::kFp6 && i < 12; ++i) {
    lines[1 + i] |= (lines[13 + i % 4] << (6 - i / 4 * 2)) & 0xc0c0c0c0U;
  }
  for (int64_t i = 0; i * kLineBytes < slab_bytes(Format); ++i) {
    store_words(to + i * kLineBytes, lines[i]);
  }
}

// `b` is the transpose of the weights, with either stride 1.
inline void quantise(const Matrix& b, const QuantisedMatrix& weights) {
  const auto quantise_slab = weights.format == WeightFormat::kFp6
                                 ? quantise_lanes<WeightFormat::kFp6>
                                 : quantise_lanes<WeightFormat::kInt8>;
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

template <class T>
void widen_panel(const WidenArgs& args, int64_t row, int64_t rows) {
  const QuantisedMatrix& weights = args.weights;
  const Vec unit(unit_of(weights.format));
  const IntVec offset(weights.format == WeightFormat::kInt8 ? kWideOffset : kNarrowOffset);
  for (int64_t first = 0; first < weights.cols; first += kSlabDepth) {
    alignas(64) uint8_t slab[kExpandedSlabBytes];
    alignas(64) uint8_t turned[kPanelColumns * kSlabDepth];
    expand(weights, row, first / kSlabDepth, 1, slab);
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

inline void widen(const WidenArgs& args) {
  with_type(args.out.dtype, [&]<class T>(T) {
    parallel_ranges(args.out.rows, kPanelColumns, [&](int64_t begin, int64_t end) {
      if (args.rows == nullptr) {
        widen_panel<T>(args, begin, end - begin);
        return;
      }
      for (int64_t row = begin; row < end; ++row) {
        for_each_vector(args.out.cols, [&](int64_t at, int64_t count) {
          float values[kLanes] = {};
          for (int64_t i = 0; i < count; ++i) {
            const auto [units, scale_bits] = weight_at(args.weights, args.rows[row], at + i);
            values[i] = static_cast<float>(units) * unit_of(args.weights.format) *
                        std::bit_cast<float>(scale_bits << 16);
          }
          store(row_of<T>(args.out, row) + at, Vec::loadu(values), count);
        });
      }
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
