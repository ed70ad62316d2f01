#pragma once

#include "kernels/cuda/matmul/quantised.h"

// The weights of pre-quantised checkpoints, as their files have them, for the tensor cores' product
// and for widening.
namespace headrace::cuda {

__device__ __forceinline__ float from_fp16(uint32_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t size = (bits & 0x7fffU) << 13;
  if (size >= 0x0f800000U) return __uint_as_float(sign | 0x7f800000U | size);
  return __uint_as_float(sign | size) * 0x1p112F;
}

// A 64-bit division takes several times as long.
__device__ __forceinline__ int64_t small_quotient(int64_t a, int32_t b) {
  return static_cast<uint32_t>(a) / static_cast<uint32_t>(b);
}

__device__ __forceinline__ uint32_t word_at(const QuantisedMatrix& weights, int64_t offset,
                                            int64_t index) {
  return reinterpret_cast<const uint32_t*>(weights.data + offset)[index];
}

__device__ __forceinline__ float scale_at(const QuantisedMatrix& weights, int64_t row,
                                          int64_t group) {
  const int64_t index =
      has_nibbles(weights.format)
          ? group * weights.rows + row
          : small_quotient(row, weights.grouping.rows) * groups_in(weights) + group;
  const int64_t start = parts_of(weights).scales;
  const DType type = weights.grouping.scale_type;
  if (type == DType::kF32) return __uint_as_float(word_at(weights, start, index));
  const uint32_t bits = reinterpret_cast<const uint16_t*>(weights.data + start)[index];
  return type == DType::kF16 ? from_fp16(bits) : from_bf16(bits);
}

__device__ __forceinline__ uint32_t zero_at(const QuantisedMatrix& weights, int64_t row,
                                            int64_t group) {
  const uint32_t word = word_at(weights, parts_of(weights).zeros, (group * weights.rows + row) / 8);
  const uint32_t zeros = zero_points(word, weights.grouping.zero_offset);
  return (zeros >> nibble_shift(weights.format, row % 8)) & 15;
}

// As SlabShare: of each 32 inputs, a thread has eight neighbours for each of its two outputs. What
// lies past the last input meets zeros. Reordered inputs do not come here.
template <WeightFormat Format>
struct GroupedShare {
  static constexpr int kWords = describe(Format).code_bits / 4;

  // By the group of 32, and then the output. Four-bit codes are in GPTQ's order.
  uint32_t codes[2][2][kWords] = {};
  uint32_t zeros[2][2] = {};
  float scales[2][2] = {};

  __device__ __forceinline__ void fetch(QuantisedMatrix weights, int64_t panel, int64_t slab) {
    weights.format = Format;  // As a constant, it folds the descriptor away.
    HEADRACE_EACH_OF(i, 4) {
      const int64_t row = panel * kPanelColumns + int64_t{2} * this_pair() + i % 2;
      const int64_t first = slab * kSlabDepth + i / 2 * kGroupDepth;
      if (row >= weights.rows || first >= weights.cols) continue;
      const int64_t group = small_quotient(first, weights.grouping.depth);
      scales[i / 2][i % 2] = scale_at(weights, row, group);
      const int64_t col = first + int64_t{8} * this_quad();
      if (col >= weights.cols) continue;
      uint32_t (&own)[kWords] = codes[i / 2][i % 2];
      if constexpr (!has_nibbles(Format)) {
        const WordPair both =
            *reinterpret_cast<const WordPair*>(weights.data + row * weights.cols + col);
        HEADRACE_EACH_OF(word, 2) own[word] = both.words[word];
      } else if constexpr (!packs_outputs(Format)) {
        own[0] = word_at(weights, 0, col / 8 * weights.rows + row);
      } else {
        HEADRACE_EACH_OF(input, 8) {
          const uint32_t word = word_at(weights, 0, (col + input) * (weights.rows / 8) + row / 8);
          own[0] |= ((word >> nibble_shift(Format, row % 8)) & 15) << (4 * input);
        }
      }
      if constexpr (kWords == 1) zeros[i / 2][i % 2] = zero_at(weights, row, group);
    }
  }

  __device__ __forceinline__ static int depth_of(int step) { return depth_in_rows(step); }

  __device__ __forceinline__ uint32_t pair(int step, int output, int odd) const {
    if constexpr (!has_nibbles(Format)) {
      // In place, the bits mean 2^-120 of their value. The code of NaN is taken for 480.
      const uint32_t bytes = codes[step / 2][output][step % 2] >> (8 * odd);
      return multiply_add_pairs(((bytes & 0x007f007fU) << 4) | ((bytes & 0x00800080U) << 8),
                                0x7b807b80U, 0);
    } else {
      // 128 plus the code, less 128 plus the zero.
      const uint32_t nibbles = codes[step / 2][output][0] >> (step % 2 * 16 + 4 * odd);
      return multiply_add_pairs((nibbles & 0xfU) | ((nibbles & 0xf00U) << 8) | 0x43004300U,
                                0x3f803f80U, zeros[step / 2][output] * 0x00010001U | 0xc300c300U);
    }
  }

  __device__ __forceinline__ float scale(int group, int output) const {
    return scales[group][output];
  }
};

__device__ __forceinline__ float from_fp8(uint32_t code) {
  return (code & 0x7f) == 0x7f ? NAN : from_fp16((code & 0x80) << 8 | (code & 0x7f) << 7) * 256;
}

// A thread takes eight neighbours in the result, which have the same group.
template <WeightFormat Format>
__global__ void __launch_bounds__(kThreads)
    widen_groups_kernel(QuantisedMatrix weights, Matrix out) {
  static_assert(kRun == 8);
  weights.format = Format;
  const int64_t runs = out.cols / kRun;
  const Place place{this_thread() / runs, this_thread() % runs * kRun};
  if (place.row >= out.rows) return;
  Run run;
  if (!has_nibbles(weights.format)) {
    const float scale =
        scale_at(weights, place.row, small_quotient(place.col, weights.grouping.depth));
    const RunOf<uint8_t> codes = load_raw(weights.data + place.row * out.cols + place.col, kRun);
    HEADRACE_EACH_OF_RUN(i) run[i] = from_fp8(codes[i]) * scale;
    store(out, place, run, kRun);
    return;
  }
  const int64_t col = place.row;
  int64_t group = small_quotient(col, weights.grouping.depth);
  if (weights.grouping.is_reordered) {
    const int64_t stored = word_at(weights, parts_of(weights).order, col);
    if (stored < groups_in(weights)) group = stored;
  }
  HEADRACE_EACH_OF_RUN(i) {
    const int64_t row = place.col + i;
    const uint32_t code =
        packs_outputs(weights.format)
            ? word_at(weights, 0, col * runs + place.col / 8) >> nibble_shift(weights.format, i)
            : word_at(weights, 0, col / 8 * weights.rows + row) >> (col % 8 * 4);
    run[i] = (static_cast<float>(code & 15) - static_cast<float>(zero_at(weights, row, group))) *
             scale_at(weights, row, group);
  }
  store(out, place, run, kRun);
}

// The rows of `a` are whole and aligned words of eight bytes, and so are grouped weights.
inline void multiply_quantised(const QuantisedProductArgs& args) {
  with_format<Storage::kSlabs, Storage::kRows>(args.weights.format, [&]<WeightFormat Format>() {
    launch_quantised<SlabShare<Format>>(args);
  });
  with_format<Storage::kBlocks, Storage::kNibbles>(args.weights.format, [&]<WeightFormat Format>() {
    launch_quantised<GroupedShare<Format>>(args);
  });
}

inline void widen(const WidenArgs& args) {
  const Matrix& out = args.out;
  with_format<Storage::kBlocks, Storage::kNibbles>(args.weights.format, [&]<WeightFormat Format>() {
    launch(widen_groups_kernel<Format>, groups_of(out.rows * out.cols / kRun, kThreads),
           args.weights, out);
  });
  with_format<Storage::kSlabs, Storage::kRows>(args.weights.format, [&]<WeightFormat Format>() {
    launch(widen_kernel<Format>,
           groups_of(out.rows, kPanelColumns) * groups_of(out.cols, kWidenedCols), args);
  });
}

}  // namespace headrace::cuda
