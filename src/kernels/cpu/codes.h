#pragma once

#include "kernels/cpu/strip_tile.h"
#include "kernels/quantised.h"

// Vectors of bytes, and how the codes of each format become the bytes that are multiplied.
namespace headrace::cpu::HEADRACE_ISA {

using Bytes [[gnu::vector_size(kLanes * 4)]] = uint8_t;
using Words [[gnu::vector_size(kLanes * 4)]] = uint32_t;

template <class To, class From>
HEADRACE_INLINE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

HEADRACE_INLINE Words load_words(const void* from) {
  Words words;
  std::memcpy(&words, from, sizeof(words));
  return words;
}

HEADRACE_INLINE void store_words(void* to, Words words) { std::memcpy(to, &words, sizeof(words)); }
HEADRACE_INLINE Words repeated(uint32_t word) { return Words{} + word; }

// A vector whose every 16 bytes are a table.
template <class Entry>
consteval std::array<uint8_t, kLanes * 4> make_table(Entry entry) {
  std::array<uint8_t, kLanes * 4> table{};
  for (int i = 0; i < kLanes * 4; ++i) table[i] = static_cast<uint8_t>(entry(i % 16));
  return table;
}

// Each index picks among its own 16 bytes, by its low four bits. One with its top bit set gives 0.
HEADRACE_INLINE Words look_up(Words table, Words indices) {
#ifdef CPU_CAPABILITY_AVX512
  return same_bits<Words>(
      _mm512_shuffle_epi8(same_bits<__m512i>(table), same_bits<__m512i>(indices)));
#elif defined(CPU_CAPABILITY_AVX2)
  return same_bits<Words>(
      _mm256_shuffle_epi8(same_bits<__m256i>(table), same_bits<__m256i>(indices)));
#else
  const auto entries = same_bits<Bytes>(table);
  auto bytes = same_bits<Bytes>(indices);
  for (int i = 0; i < kLanes * 4; ++i) {
    bytes[i] = bytes[i] < 128 ? entries[i / 16 * 16 + bytes[i] % 16] : 0;
  }
  return same_bits<Words>(bytes);
#endif
}

// x86 multiplies unsigned bytes by signed ones, so weights are their units plus an offset. That of
// the narrow formats keeps AVX2's 16-bit sum of two products from overflowing.
inline constexpr int kWideOffset = 128;
inline constexpr int kNarrowOffset = 64;

// The top two bits of each byte are ignored.
HEADRACE_INLINE Words bytes_of_fp6(Words codes) {
  // Up to 16, a code without its sign is its own units.
  static constexpr auto kMore =
      make_table([](int i) { return units_of_float(31 - i, 3) - 31 + i; });
  const Words size = codes & 0x1f1f1f1fU;
  const Words units = size + look_up(load_words(kMore.data()), 0x8f8f8f8fU - size);
#ifdef CPU_CAPABILITY_AVX512
  const __m512i offset = _mm512_set1_epi8(kNarrowOffset);
  const auto lanes = same_bits<__m512i>(units);
  const __mmask64 negative = _mm512_test_epi8_mask(same_bits<__m512i>(codes), _mm512_set1_epi8(32));
  return same_bits<Words>(
      _mm512_mask_sub_epi8(_mm512_add_epi8(offset, lanes), negative, offset, lanes));
#elif defined(CPU_CAPABILITY_AVX2)
  return same_bits<Words>(
      _mm256_add_epi8(_mm256_sign_epi8(same_bits<__m256i>(units), same_bits<__m256i>(codes << 2)),
                      _mm256_set1_epi8(kNarrowOffset)));
#else
  const Words negative = (codes >> 5) & 0x01010101U;
  const Words flipped = units ^ ((negative << 6) - negative);
  return flipped + negative + (0x40404040U ^ (negative << 6));
#endif
}

// Line `line` of the codes that start at `codes`, as bytes with an offset.
template <WeightFormat Format>
HEADRACE_INLINE Words line_of(const uint8_t* codes, int64_t line) {
  const auto stored = [codes](int64_t index) { return load_words(codes + index * kLineBytes); };
  if constexpr (Format != WeightFormat::kFp6) return stored(line);
  if (line < 12) return bytes_of_fp6(stored(line));
  const auto merged = [](Words low, Words high, uint32_t mask) {
    return (low & mask) | (high & ~mask);
  };
  return bytes_of_fp6(merged(merged(stored(line - 12) >> 6, stored(line - 8) >> 4, 0x03030303),
                             stored(line - 4) >> 2, 0x0f0f0f0f));
}

// An expanded slab is laid out as one of int8, but has the offset of its own format.
inline constexpr int64_t kExpandedSlabBytes = 17 * kLineBytes;
inline constexpr int64_t kMostExpandedSlabs = 6;

inline void expand_mxfp4(const QuantisedMatrix& weights, int64_t row, int64_t first_slab,
                         int64_t slabs, uint8_t* to) {
  static constexpr auto kUnits =
      make_table([](int code) { return kNarrowOffset + units_of_float(code, 1); });
  // Two bytes of each word, with a zero after each.
  static constexpr std::array kSpread = {
      make_table([](int i) { return i % 2 == 1 ? 128 : i / 4 * 4 + i % 4 / 2; }),
      make_table([](int i) { return i % 2 == 1 ? 128 : i / 4 * 4 + i % 4 / 2 + 2; })};
  constexpr int64_t kSlabWords = kSlabDepth / 8;
  const int64_t row_words = weights.cols / 8;
  const int64_t words = std::min(slabs * kSlabWords, row_words - first_slab * kSlabWords);
  alignas(64) float turned[kMostExpandedSlabs * kSlabWords * kStripColumns];
  pack_strip(Matrix{weights.data, DType::kF32, row_words, weights.rows, 1, row_words}, row,
             first_slab * kSlabWords, words, turned);

  const int64_t row_groups = weights.cols / kGroupDepth;
  const int64_t rows = std::min(kStripColumns, weights.rows - row);
  for (int64_t slab = 0; slab < slabs; ++slab, to += kExpandedSlabBytes) {
    const int64_t group = 2 * (first_slab + slab);
    const int64_t second = group + 1 < row_groups ? 1 : 0;
    uint32_t scales[kStripColumns] = {};
    for (int64_t r = 0; r < rows; ++r) {
      const uint8_t* pair = weights.scales + (row + r) * row_groups + group;
      scales[r] = pair[0] | (pair[second] << 16);
    }
    for (uint32_t& pair : scales)
      pair = bits_of_power(pair & 0xff) | bits_of_power(pair >> 16) << 16;
    std::memcpy(to, scales, kLineBytes);
#pragma GCC unroll 16
    for (int64_t line = 0; line < 16; ++line) {
      for (int64_t lane = 0; lane < kStripColumns; lane += kLanes) {
        const Words pairs =
            look_up(load_words(turned + (slab * kSlabWords + line / 2) * kStripColumns + lane),
                    load_words(kSpread[line % 2].data()));
        store_words(to + (1 + line) * kLineBytes + lane * 4,
                    look_up(load_words(kUnits.data()), (pairs | (pairs << 4)) & 0x0f0f0f0fU));
      }
    }
  }
}

// Up to kMostExpandedSlabs of the strip that starts at `row`.
inline void expand(const QuantisedMatrix& weights, int64_t row, int64_t first_slab, int64_t slabs,
                   uint8_t* to) {
  if (weights.format == WeightFormat::kMxfp4) {
    expand_mxfp4(weights, row, first_slab, slabs, to);
    return;
  }
  const int64_t bytes = slab_bytes(weights.format);
  const uint8_t* from =
      weights.data + quantised_bytes(weights.format, row, weights.cols) + first_slab * bytes;
  if (weights.format == WeightFormat::kInt8) {
    std::memcpy(to, from, slabs * bytes);
    return;
  }
  for (int64_t slab = 0; slab < slabs; ++slab, from += bytes, to += kExpandedSlabBytes) {
    std::memcpy(to, from, kLineBytes);
    for (int64_t at = kLineBytes; at < 2 * kLineBytes; at += kLanes * 4) {
#pragma GCC unroll 16
      for (int64_t line = 0; line < 16; ++line) {
        store_words(to + at + line * kLineBytes, line_of<WeightFormat::kFp6>(from + at, line));
      }
    }
  }
}

}  // namespace headrace::cpu::HEADRACE_ISA
