#pragma once

#include "kernels/cpu/matmul/panel_tile.h"

// Vectors of bytes, and the CPU's codec for each format in slabs.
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

constexpr bool is_wide(WeightFormat format) { return describe(format).code_bits == 8; }
constexpr int offset_of(WeightFormat format) {
  return is_wide(format) ? kWideOffset : kNarrowOffset;
}

// The bf16 scale that makes `top` of a group's largest size.
inline Vec scale_for(Vec largest, float top) {
  return as_floats((as_bits(largest / Vec(top)) + IntVec(0x8000)) & IntVec(-0x10000));
}

inline Vec inverse_of(Vec scale) { return (Vec(1) / scale) & (scale > Vec(0)); }

// A lane is one output. Each codec has:
//
//   bytes_of<Vbmi>(codes)    Their units plus the offset. Bits above a code are ignored. With
//   `Vbmi`,
//                            an AVX-512 processor must have that.
//   scale_of(values, size)   The scale of a group whose largest size is given.
//   code_of(value)           The nearest code to a value within the format's range.
template <WeightFormat Format>
struct Codec;

template <>
struct Codec<WeightFormat::kInt8> {
  template <bool Vbmi>
  HEADRACE_INLINE static Words bytes_of(Words codes) {
    return codes;
  }
  static Vec scale_of(const Vec* /*values*/, Vec largest) { return scale_for(largest, 127); }
  static Words code_of(Vec value) { return same_bits<Words>(value + Vec(0x1p23F + 128)) & 0xff; }
};

template <>
struct Codec<WeightFormat::kFp6> {
  static constexpr float kLargest = largest_value(WeightFormat::kFp6);

  template <bool Vbmi>
  HEADRACE_INLINE static Words bytes_of(Words codes) {
#ifdef CPU_CAPABILITY_AVX512
    if constexpr (Vbmi) {
      static constexpr auto kAll = make_table<64>(
          [](int code) { return kNarrowOffset + units_of(WeightFormat::kFp6, code); });
      Words bytes;
      asm("vpermb %2, %1, %0" : "=v"(bytes) : "v"(codes), "v"(load_words(kAll.data())));
      return bytes;
    }
#endif
    // Up to 16, a code without its sign is its own units.
    static constexpr auto kMore =
        make_table([](int i) { return units_of(WeightFormat::kFp6, 31 - i) - 31 + i; });
    const Words size = codes & 0x1f1f1f1fU;
    const Words units = size + look_up(load_words(kMore.data()), 0x8f8f8f8fU - size);
#ifdef CPU_CAPABILITY_AVX512
    const __m512i offset = _mm512_set1_epi8(kNarrowOffset);
    const auto lanes = same_bits<__m512i>(units);
    const __mmask64 negative =
        _mm512_test_epi8_mask(same_bits<__m512i>(codes), _mm512_set1_epi8(32));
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

  // The steps double at 2 and at 4, so the scale that just fits the largest value is seldom the one
  // with the least squared error.
  static Vec scale_of(const Vec* values, Vec largest) {
    Vec best = scale_for(largest, kLargest);
    Vec least(INFINITY);
    for (int trial = 0; trial < 8; ++trial) {
      const float top = 7.625F - 0.25F * static_cast<float>(trial);
      const Vec scale = scale_for(largest, top);
      const Vec inverse = inverse_of(scale);
      Vec error(0);
      for (int64_t i = 0; i < kGroupDepth; ++i) {
        const Vec size = values[i].abs() * inverse;
        const Vec shifter = shifter_for(size);
        const Vec miss = (at::vec::clamp_max(size, Vec(kLargest)) + shifter - shifter) - size;
        error = fmadd(miss, miss, error);
      }
      error = error / Vec(top * top);
      best = Vec::blendv(best, scale, error < least);
      least = at::vec::clamp_max(least, error);
    }
    return best;
  }

  static Words code_of(Vec value) {
    const auto shifter = same_bits<Words>(shifter_for(value.abs()));
    const Words steps = same_bits<Words>(value.abs() + same_bits<Vec>(shifter)) - shifter;
    const Words exponent = (shifter >> 23) - (127 + 20);
    return ((steps + exponent * 8) & 31) | (same_bits<Words>(value) >> 31 << 5);
  }

  // Adding this rounds a size to three bits of fraction, and one below 1 to eighths.
  static Vec shifter_for(Vec size) {
    const Vec bounded = at::vec::clamp(size, Vec(1), Vec(kLargest));
    return as_floats((as_bits(bounded) & IntVec(0x7f800000)) + IntVec(20 << 23));
  }
};

}  // namespace headrace::cpu::HEADRACE_ISA
