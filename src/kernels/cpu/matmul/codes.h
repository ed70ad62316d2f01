#pragma once

#include "kernels/cpu/matmul/panel_tile.h"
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

// A vector whose every `Size` bytes are a table.
template <int Size = 16, class Entry>
consteval std::array<uint8_t, kLanes * 4> make_table(Entry entry) {
  std::array<uint8_t, kLanes * 4> table{};
  for (int i = 0; i < kLanes * 4; ++i) table[i] = static_cast<uint8_t>(entry(i % Size));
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

// The top two bits of each byte are ignored. With `Vbmi`, an AVX-512 processor must have that.
template <bool Vbmi>
HEADRACE_INLINE Words bytes_of_fp6(Words codes) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (Vbmi) {
    static constexpr auto kAll =
        make_table<64>([](int code) { return kNarrowOffset + units_of_float(code, 3); });
    Words bytes;
    asm("vpermb %2, %1, %0" : "=v"(bytes) : "v"(codes), "v"(load_words(kAll.data())));
    return bytes;
  }
#endif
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
template <WeightFormat Format, bool Vbmi = false>
HEADRACE_INLINE Words line_of(const uint8_t* codes, int64_t line) {
  const auto stored = [codes](int64_t index) { return load_words(codes + index * kLineBytes); };
  if constexpr (Format != WeightFormat::kFp6) return stored(line);
  if (line < 12) return bytes_of_fp6<Vbmi>(stored(line));
  const auto merged = [](Words low, Words high, uint32_t mask) {
    return (low & mask) | (high & ~mask);
  };
  return bytes_of_fp6<Vbmi>(
      merged(merged(stored(line - 12) >> 6, stored(line - 8) >> 4, 0x03030303),
             stored(line - 4) >> 2, 0x0f0f0f0f));
}

// An expanded slab is laid out as one of int8, but has the offset of its own format.
inline constexpr int64_t kExpandedSlabBytes = 17 * kLineBytes;
inline constexpr int64_t kMostExpandedSlabs = 6;

// Bytes 2 * half and the next of each word, each with a zero after it.
HEADRACE_INLINE Words spread(Words words, int64_t half) {
  static constexpr std::array kPlaces = {
      make_table([](int i) { return i % 2 == 1 ? 128 : i / 4 * 4 + i % 4 / 2; }),
      make_table([](int i) { return i % 2 == 1 ? 128 : i / 4 * 4 + i % 4 / 2 + 2; })};
  return look_up(words, load_words(kPlaces[half].data()));
}

// Makes a line of each word from `first` on in 16 rows, kLanes words at a time. Rows are
// `row_bytes` long, and what lies past `end` counts as zeros.
inline void turn_rows(const uint8_t* first, int64_t row_bytes, const uint8_t* end, int64_t words,
                      uint8_t* lines) {
  for (int64_t word = 0; word < words; word += kLanes) {
    for (int64_t lane = 0; lane < kPanelColumns; lane += kLanes) {
      const uint8_t* from = first + lane * row_bytes + word * 4;
      uint8_t* to = lines + word * kLineBytes + lane * 4;
      const bool inside = end - from >= (kLanes - 1) * row_bytes + kLanes * 4;
      if (inside && row_bytes % 4 == 0) {
        transpose_words(from, row_bytes / 4, to, kPanelColumns);
        continue;
      }
      Words copy[kLanes];
      for (int64_t r = 0; r < kLanes; ++r, from += row_bytes) {
        copy[r] = inside ? load_words(from) : Words{};
        if (!inside && from < end) std::memcpy(copy + r, from, std::min(kLanes * 4, end - from));
      }
      transpose_words(copy, kLanes, to, kPanelColumns);
    }
  }
}

// Past the end of a row come the next one's codes, which meet zeros.
inline void expand_mxfp4(const QuantisedMatrix& weights, int64_t row, int64_t first_slab,
                         int64_t slabs, uint8_t* to) {
  static constexpr auto kUnits =
      make_table([](int code) { return kNarrowOffset + units_of_float(code, 1); });
  const int64_t groups = weights.cols / kGroupDepth;
  const int64_t first_group = row * groups + 2 * first_slab;
  alignas(64) uint8_t codes[kMostExpandedSlabs * 8][kLineBytes];
  alignas(64) uint8_t scales[kLanes][kLineBytes];
  turn_rows(weights.data + 16 * first_group, 16 * groups, weights.data + 16 * weights.rows * groups,
            8 * slabs, codes[0]);
  turn_rows(weights.scales + first_group, groups, weights.scales + weights.rows * groups,
            ceil_div(slabs, 2), scales[0]);
  for (int64_t slab = 0; slab < slabs; ++slab, to += kExpandedSlabBytes) {
    for (int64_t at = 0; at < kLineBytes; at += kLanes * 4) {
      const uint32_t present = 2 * (first_slab + slab) + 1 < groups ? 0xffffffff : 0xffff;
      const Words powers = spread(load_words(scales[slab / 2] + at), slab % 2);
      // As bits_of_power: one more than 0 or 255 has none of the bits of 0xfe.
      const Words is_usual = (((powers + 0x00010001U) & 0x00fe00feU) + 0x00fe00feU) >> 2;
      store_words(to + at, ((powers << 7) | (~is_usual & 0x00400040U)) & present);
#pragma GCC unroll 16
      for (int64_t line = 0; line < 16; ++line) {
        const Words pairs = spread(load_words(codes[8 * slab + line / 2] + at), line % 2);
        store_words(to + (1 + line) * kLineBytes + at,
                    look_up(load_words(kUnits.data()), (pairs | (pairs << 4)) & 0x0f0f0f0fU));
      }
    }
  }
}

// Up to kMostExpandedSlabs of the panel that starts at `row`.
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
