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

#ifdef CPU_CAPABILITY_AVX512
// By the low six bits of each code, in one instruction of VBMI.
template <WeightFormat Format>
HEADRACE_INLINE Words look_up_units(Words codes) {
  static constexpr auto kAll =
      make_table<64>([](int code) { return kNarrowOffset + units_of(Format, code); });
  Words bytes;
  asm("vpermb %2, %1, %0" : "=v"(bytes) : "v"(codes), "v"(load_words(kAll.data())));
  return bytes;
}
#endif

inline Vec rounded_to_bf16(Vec values) {
  return as_floats((as_bits(values) + IntVec(0x8000)) & IntVec(-0x10000));
}

// The bf16 scale that makes `top` of a group's largest size.
inline Vec scale_for(Vec largest, float top) { return rounded_to_bf16(largest / Vec(top)); }

inline Vec inverse_of(Vec scale) { return (Vec(1) / scale) & (scale.abs() > Vec(0)); }

// A lane is one output. Each codec has:
//
//   bytes_of<Vbmi>(codes)    Their units plus the offset. Bits above a code are ignored. With
//                            `Vbmi`, an AVX-512 processor must have that.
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
    if constexpr (Vbmi) return look_up_units<WeightFormat::kFp6>(codes);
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

template <>
struct Codec<WeightFormat::kInt4> {
  static constexpr WeightFormat kFormat = WeightFormat::kInt4;

  template <bool Vbmi>
  HEADRACE_INLINE static Words bytes_of(Words codes) {
#ifdef CPU_CAPABILITY_AVX512
    if constexpr (Vbmi) return look_up_units<kFormat>(codes);
#endif
    static constexpr auto kUnits =
        make_table([](int code) { return kNarrowOffset + units_of(kFormat, code); });
    return look_up(load_words(kUnits.data()), codes & 0x0f0f0f0fU);
  }

  // Each trial takes the value of the largest size to near one end of the levels, and then fits the
  // scale to the codes by least squares.
  static Vec scale_of(const Vec* values, Vec largest) {
    Vec highest = values[0];
    for (int64_t i = 1; i < kGroupDepth; ++i) highest = larger(highest, values[i]);
    const Vec extreme = Vec::blendv(largest.neg(), largest, highest == largest);
    const Vec inverse = inverse_of(extreme);
    Vec best(1 / lowest_value(kFormat));
    Vec most(0);
    for (int trial = 0; trial < 8; ++trial) {
      const Vec end(trial < 4 ? lowest_value(kFormat) : largest_value(kFormat));
      const Vec top = end * Vec(0.88F + 0.08F * static_cast<float>(trial % 4));
      Vec overlap(0);
      Vec squares(0);
      for (int64_t i = 0; i < kGroupDepth; ++i) {
        const Vec share = values[i] * inverse;
        const Words bytes = bytes_of<false>(code_of(share * top)) & 0xff;
        const Vec level = at::vec::convert<float>(same_bits<IntVec>(bytes - kNarrowOffset));
        overlap = fmadd(share, level, overlap);
        squares = fmadd(level, level, squares);
      }
      const Vec scale = overlap / squares;
      best = Vec::blendv(best, scale, scale * overlap > most);
      most = larger(most, scale * overlap);
    }
    return rounded_to_bf16(best * extreme);
  }

  // A binary search among the midpoints between levels, which are whole numbers once doubled.
  HEADRACE_INLINE static Words code_of(Vec value) {
    using Signed [[gnu::vector_size(kLanes * 4)]] = int32_t;
    static constexpr auto kLeast = make_table(
        [](int code) { return 128 + units_of(kFormat, code - 1) + units_of(kFormat, code); });
    const auto doubled =
        same_bits<Signed>(at::vec::convert<int32_t>(fmadd(value, Vec(2), Vec(128))));
    Words code{};
#pragma GCC unroll 4
    for (uint32_t step = 8; step > 0; step /= 2) {
      const Words least = look_up(load_words(kLeast.data()), code | (0x80808000U + step));
      code |= same_bits<Words>(doubled >= same_bits<Signed>(least)) & step;
    }
    return code;
  }
};

}  // namespace headrace::cpu::HEADRACE_ISA
