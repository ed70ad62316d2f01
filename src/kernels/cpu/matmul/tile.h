#pragma once

#include "kernels/cpu/simd.h"

// The register tile that every product is made of, and the packing of its operands.
//
// Operands are arrays of 32-bit words, typed as float. A word is one step along the summed
// dimension: an fp32 value, or two neighbouring bf16 values where the CPU multiplies such pairs.
namespace headrace::cpu::HEADRACE_ISA {

// Three vectors of columns by this many rows take three quarters of the vector registers.
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
inline constexpr int64_t kTileRows = 8;
#elif defined(CPU_CAPABILITY_AVX2)
inline constexpr int64_t kTileRows = 4;
#else
inline constexpr int64_t kTileRows = 2;
#endif
inline constexpr int kTileVectors = 3;

// With a check on every access, the unrolled loop takes minutes to compile.
#ifdef __SANITIZE_ADDRESS__
inline constexpr int kUnrolledSteps = 1;
#else
inline constexpr int kUnrolledSteps = 8;
#endif

// Multiplies in fp32, widening bf16 while it is packed.
struct Fp32Dot {
  using Element = float;
  static constexpr int64_t kPerWord = 1;

  HEADRACE_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) { return fmadd(a, b, sum); }

  // Words from `count` consecutive elements.
  template <class T>
  HEADRACE_INLINE static Vec along_row(const T* from, int64_t count) {
    return load(from, count);
  }

  // Words from `count` columns of the `rows` rows that share a word.
  template <class T>
  HEADRACE_INLINE static Vec across_rows(const T* from, int64_t /*stride*/, int64_t /*rows*/,
                                         int64_t count) {
    return load(from, count);
  }

  // Words from kPerWord rows that are in registers.
  HEADRACE_INLINE static Vec join(const Vec* rows) { return rows[0]; }
};

#ifdef __AVX512BF16__
struct Bf16Dot {
  using Element = Bf16;
  static constexpr int64_t kPerWord = 2;

  HEADRACE_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, std::bit_cast<__m512bh>(__m512(a)),
                            std::bit_cast<__m512bh>(__m512(b)));
  }

  HEADRACE_INLINE static Vec along_row(const Bf16* from, int64_t count) {
    return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16((uint64_t{1} << count) - 1, from));
  }

  HEADRACE_INLINE static Vec across_rows(const Bf16* from, int64_t stride, int64_t rows,
                                         int64_t count) {
    const IntVec first = load_halves(from, count);
    return as_floats(rows > 1 ? first | (load_halves(from + stride, count) << IntVec(16)) : first);
  }

  HEADRACE_INLINE static Vec join(const Vec* rows) {
    const __m512i interleave =
        _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                         21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    const auto both = std::bit_cast<__m512i>(_mm512_cvtne2ps_pbh(rows[1], rows[0]));
    return _mm512_castsi512_ps(_mm512_permutexvar_epi16(interleave, both));
  }
};
#else
using Bf16Dot = Fp32Dot;
#endif

// The fastest way to multiply elements of type T.
template <class T>
using DotFor = std::conditional_t<std::is_same_v<T, Bf16>, Bf16Dot, Fp32Dot>;

// The left operand of a tile. Its words are broadcast one by one, so any strides will do.
struct Left {
  const float* words;
  int64_t row_stride;
  int64_t step_stride;

  Left from_row(int64_t row) const { return {words + row * row_stride, row_stride, step_stride}; }
};

// Sums `steps` outer products in registers, then calls finish(row, vector, sum) for each of the
// kTileRows x Vectors sums.
template <class Dot, int Vectors, class Finish>
HEADRACE_INLINE void multiply_tile(Left left, const float* right, int64_t right_stride,
                                   int64_t steps, const Finish& finish) {
  Vec sums[kTileRows * Vectors];
#pragma GCC unroll 32
  for (Vec& sum : sums) sum = Vec(0);
  const float* words = left.words;
#pragma GCC unroll kUnrolledSteps
  for (int64_t step = 0; step < steps; ++step, words += left.step_stride, right += right_stride) {
    Vec columns[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) columns[v] = Vec::loadu(right + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      const Vec word(words[r * left.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        sums[r * Vectors + v] = Dot::multiply_add(word, columns[v], sums[r * Vectors + v]);
      }
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kTileRows * Vectors; ++i) finish(i / Vectors, i % Vectors, sums[i]);
}

// The packers read `lines` rows or columns of `depth` elements, and pad with zeros.

// An odd number of cache lines, so that the rows of a tile do not compete for one set.
constexpr int64_t padded_row_words(int64_t steps) { return round_up(steps, 32) + 16; }

// From lines that are contiguous along the depth, to to[line][step]. Lines are padded to whole
// tiles, and steps to whole vectors.
template <class T>
void pack_rows(const T* from, int64_t stride, int64_t lines, int64_t depth, float* to,
               int64_t to_stride) {
  using Dot = DotFor<T>;
  constexpr int64_t kSpan = kLanes * Dot::kPerWord;
  for (int64_t line = 0; line < round_up(lines, kTileRows); ++line) {
    const T* row = from + line * stride;
    float* words = to + line * to_stride;
    for_each_vector<kSpan>(depth, [=](int64_t at, int64_t count) {
      (line < lines ? Dot::along_row(row + at, count) : Vec(0)).store(words + at / Dot::kPerWord);
    });
  }
}

// From lines that lie side by side, to slivers of `width` lines: to[sliver][step][line]. Lines are
// padded to whole vectors. Where there are several slivers, each has room for `sliver_steps`.
template <class T>
void pack_interleaved(const T* from, int64_t stride, int64_t lines, int64_t depth, float* to,
                      int64_t width, int64_t sliver_steps = 0) {
  using Dot = DotFor<T>;
  // A few rows at a time, so that each sliver gets whole cache lines.
  constexpr int64_t kRun = 16;
  for (int64_t begin = 0; begin < depth; begin += kRun) {
    const int64_t end = std::min(begin + kRun, depth);
    for (int64_t first = 0; first < lines; first += width) {
      for_each_vector(std::min(width, lines - first), [=](int64_t line, int64_t count) {
        float* words = to + first * sliver_steps + begin / Dot::kPerWord * width + line;
        for (int64_t at = begin; at < end; at += Dot::kPerWord, words += width) {
          Dot::across_rows(from + at * stride + first + line, stride, depth - at, count)
              .store(words);
        }
      });
    }
  }
}

// From lines that are contiguous along the depth, to the same slivers as pack_interleaved.
template <class T>
void pack_transposed(const T* from, int64_t stride, int64_t lines, int64_t depth, float* to,
                     int64_t width) {
  using Dot = DotFor<T>;
  constexpr int64_t kSpan = kLanes * Dot::kPerWord;
  const int64_t steps = ceil_div(depth, Dot::kPerWord);
  for (int64_t first = 0; first < lines; first += kLanes) {
    float* sliver = to + round_down(first, width) * steps + first % width;
    for_each_vector<kSpan>(depth, [=](int64_t at, int64_t count) {
      alignas(64) float block[kLanes * kLanes];
      for (int64_t i = 0; i < kLanes; ++i) {
        const Vec words =
            first + i < lines ? Dot::along_row(from + (first + i) * stride + at, count) : Vec(0);
        words.store(block + i * kLanes);
      }
      float* target = sliver + at / Dot::kPerWord * width;
      if (count == kSpan) {
        transpose_words(block, kLanes, target, width);
        return;
      }
      for (int64_t step = 0; step < ceil_div(count, Dot::kPerWord); ++step) {
        for (int64_t i = 0; i < kLanes; ++i) target[step * width + i] = block[i * kLanes + step];
      }
    });
  }
}

// The two that follow make left operands as to[tile][step][row], which a tile reads in one stream.
// They take a vector of lines at a time, which may be several tiles.
static_assert(kLanes % kTileRows == 0 || kTileRows % kLanes == 0);

HEADRACE_INLINE void store_in_tiles(const float* words, int64_t line, int64_t step, int64_t steps,
                                    float* to) {
  constexpr int64_t kRun = std::min(kLanes, kTileRows);
  for (int64_t i = 0; i < kLanes; i += kRun) {
    float* tile = to + round_down(line + i, kTileRows) * steps + line % kTileRows;
    std::memcpy(tile + step * kTileRows, words + i, kRun * sizeof(float));
  }
}

template <class T>
void pack_tiles_from_columns(const T* from, int64_t stride, int64_t lines, int64_t depth,
                             float* to) {
  using Dot = DotFor<T>;
  const int64_t steps = ceil_div(depth, Dot::kPerWord);
  for (int64_t begin = 0; begin < depth; begin += 16) {
    const int64_t end = std::min(begin + 16, depth);
    for_each_vector(lines, [=](int64_t line, int64_t count) {
      for (int64_t at = begin; at < end; at += Dot::kPerWord) {
        alignas(64) float words[kLanes];
        Dot::across_rows(from + at * stride + line, stride, depth - at, count).store(words);
        store_in_tiles(words, line, at / Dot::kPerWord, steps, to);
      }
    });
  }
}

template <class T>
void pack_tiles_from_rows(const T* from, int64_t stride, int64_t lines, int64_t depth, float* to) {
  using Dot = DotFor<T>;
  constexpr int64_t kSpan = kLanes * Dot::kPerWord;
  const int64_t steps = ceil_div(depth, Dot::kPerWord);
  for (int64_t line = 0; line < lines; line += kLanes) {
    for_each_vector<kSpan>(depth, [=](int64_t at, int64_t count) {
      alignas(64) float block[kLanes * kLanes];
      alignas(64) float turned[kLanes * kLanes];
      for (int64_t i = 0; i < kLanes; ++i) {
        (line + i < lines ? Dot::along_row(from + (line + i) * stride + at, count) : Vec(0))
            .store(block + i * kLanes);
      }
      transpose_words(block, kLanes, turned, kLanes);
      for (int64_t i = 0; i < ceil_div(count, Dot::kPerWord); ++i) {
        store_in_tiles(turned + i * kLanes, line, at / Dot::kPerWord + i, steps, to);
      }
    });
  }
}

// Whether rows of T already are the words that pack_rows would make.
template <class T>
constexpr bool rows_are_words(int64_t stride, int64_t depth) {
  using Dot = DotFor<T>;
  return std::is_same_v<T, typename Dot::Element> && stride % Dot::kPerWord == 0 &&
         depth % Dot::kPerWord == 0;
}

// Rows that are contiguous along the depth, as a left operand: in place if possible, else packed
// into `buffer`.
template <class T>
Left left_from_rows(const T* from, int64_t stride, int64_t rows, int64_t depth, float* buffer) {
  constexpr int64_t kPerWord = DotFor<T>::kPerWord;
  if (rows_are_words<T>(stride, depth) && rows % kTileRows == 0) {
    return {reinterpret_cast<const float*>(from), stride / kPerWord, 1};
  }
  const int64_t buffer_stride = padded_row_words(ceil_div(depth, kPerWord));
  pack_rows(from, stride, rows, depth, buffer, buffer_stride);
  return {buffer, buffer_stride, 1};
}

}  // namespace headrace::cpu::HEADRACE_ISA
