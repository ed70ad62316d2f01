#pragma once

#include "kernels/cpu/matmul/quantise.h"

// The register tile for quantised weights. The other operand is rounded to int8 in the same groups,
// so a group's sum is exact. The groups are then scaled and added in order, and so a row's bits
// depend neither on the other rows nor on the instruction set, if that has a fused multiply-add.
namespace headrace::cpu::HEADRACE_ISA {

#ifdef CPU_CAPABILITY_AVX512
inline constexpr int kByteTileRows = 4;
inline constexpr int kByteTilePanels = 3;
#elif defined(CPU_CAPABILITY_AVX2)
inline constexpr int kByteTileRows = 4;
inline constexpr int kByteTilePanels = 1;
#else
inline constexpr int kByteTileRows = 2;
inline constexpr int kByteTilePanels = 1;
#endif

// How four products of bytes are summed. x86 without VNNI adds pairs in 16 bits first, and so takes
// the offset off wide weights and moves their signs to the other operand. Where a tile of kFours
// decodes, it needs VBMI too.
enum class ByteSum : uint8_t { kFours, kPairs, kWidePairs };

// Calls body<sum>() with the best that this CPU has.
template <class Body>
void with_byte_sum([[maybe_unused]] bool decodes, const Body& body) {
#ifdef CPU_CAPABILITY_AVX2
  body.template operator()<ByteSum::kPairs>();
#elif defined(CPU_CAPABILITY_AVX512) && !defined(__AVX512BF16__)
  if (__builtin_cpu_supports("avx512vnni") && (!decodes || __builtin_cpu_supports("avx512vbmi"))) {
    body.template operator()<ByteSum::kFours>();
  } else {
    body.template operator()<ByteSum::kPairs>();
  }
#else
  body.template operator()<ByteSum::kFours>();
#endif
}

// A sum that starts from the bits of this float ends as the bits of that much more.
inline constexpr float kSumBase = 0x1.8p23F;

// A group of a row of the left operand.
struct RoundedGroup {
  uint8_t codes[kGroupDepth];
  uint32_t start;  // kSumBase, less what the weights' offset is going to add.
  float scale;
  float shift;  // Takes kSumBase off again.
};

// Of up to kGroupDepth values.
HEADRACE_INLINE void round_group(const Bf16* from, int64_t count, int offset, float unit,
                                 RoundedGroup& group) {
  constexpr int kVectors = kGroupDepth / kLanes;
  Vec values[kVectors];
  IntVec largest(0);
  for (int v = 0; v < kVectors; ++v) {
    values[v] = count >= kGroupDepth
                    ? load(from + v * kLanes)
                    : load(from + v * kLanes, std::clamp<int64_t>(count - v * kLanes, 0, kLanes));
    largest = larger_size(largest, values[v]);
  }
  const float size = largest_size(largest);
  // Without its last two bits, the scale has an exact product with kSumBase.
  const auto scale = std::bit_cast<float>(std::bit_cast<uint32_t>(size * (1.0F / 127)) & ~3U);
  const Vec inverse(scale > 0 ? 1 / scale : 0);
  Vec sum(0);
  for (int v = 0; v < kVectors; ++v) {
    const Vec shifted = fmadd(values[v], inverse, Vec(kSumBase));
    store_bytes(group.codes + v * kLanes, as_bits(shifted) & IntVec(0xff));
    sum = sum + (shifted - Vec(kSumBase));
  }
  group.start = std::bit_cast<uint32_t>(kSumBase - static_cast<float>(offset) * sum_lanes(sum));
  group.scale = scale * unit;
  group.shift = -kSumBase * group.scale;
}

// Adds to each word the four products of its bytes.
template <ByteSum Sum>
HEADRACE_INLINE Words add_products(Words sums, Words weights, Words codes) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (Sum == ByteSum::kFours) {
    // With the intrinsic, GCC copies each sum twice. And this way only here is VNNI ever used.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(codes));
    return sums;
  }
  auto sizes = same_bits<__m512i>(weights);
  auto others = same_bits<__m512i>(codes);
  if constexpr (Sum == ByteSum::kWidePairs) {
    const auto units = same_bits<__m512i>(weights ^ 0x80808080U);
    sizes = _mm512_abs_epi8(units);
    others = _mm512_mask_sub_epi8(others, _mm512_movepi8_mask(units), __m512i{}, others);
  }
  sums += same_bits<Words>(
      _mm512_madd_epi16(_mm512_maddubs_epi16(sizes, others), _mm512_set1_epi16(1)));
  // GCC would regroup a whole group's additions, and spill their terms.
  asm("" : "+v"(sums));
  return sums;
#elif defined(CPU_CAPABILITY_AVX2)
  auto sizes = same_bits<__m256i>(weights);
  auto others = same_bits<__m256i>(codes);
  if constexpr (Sum == ByteSum::kWidePairs) {
    const auto units = same_bits<__m256i>(weights ^ 0x80808080U);
    sizes = _mm256_abs_epi8(units);
    others = _mm256_sign_epi8(others, units);
  }
  sums += same_bits<Words>(
      _mm256_madd_epi16(_mm256_maddubs_epi16(sizes, others), _mm256_set1_epi16(1)));
  asm("" : "+x"(sums));
  return sums;
#else
  using Signed [[gnu::vector_size(kLanes * 4)]] = int32_t;
  for (int shift = 0; shift < 32; shift += 8) {
    sums += ((weights >> shift) & 0xff) *
            same_bits<Words>(same_bits<Signed>(codes << (24 - shift)) >> 24);
  }
  return sums;
#endif
}

struct ByteProduct {
  const RoundedGroup* left;  // [group][row]
  const uint8_t* panels;
  int64_t panel_stride;
  int64_t slabs;
  float* totals;  // [panel][row][16], which it adds to.
  // For each group, this many lines are fetched of each of the panels that start at `ahead`, which
  // then moves on by `ahead_step` bytes.
  const uint8_t* ahead;
  int64_t ahead_stride;
  int64_t ahead_lines;
  int64_t ahead_step;
};

// A tile's totals, by row and then by vector. They stay in registers from group to group if the
// tile needs few others, which it does unless it decodes or adds pairs.
template <int Rows, int Vectors, bool NeedsFewRegisters>
class ByteTotals {
 public:
  HEADRACE_INLINE explicit ByteTotals(float* memory) : memory_(memory) {
#pragma GCC unroll 32
    for (int i = 0; i < kHeld; ++i) held_[i] = Vec::loadu(place_of(i));
  }

  HEADRACE_INLINE void add(int i, Vec sum, Vec scale) {
    if constexpr (kHeld > 0) {
      held_[i] = fmadd(sum, scale, held_[i]);
    } else {
      fmadd(sum, scale, Vec::loadu(place_of(i))).store(place_of(i));
    }
  }

  HEADRACE_INLINE void finish() const {
#pragma GCC unroll 32
    for (int i = 0; i < kHeld; ++i) held_[i].store(place_of(i));
  }

 private:
  static constexpr int kHeld =
      NeedsFewRegisters && 2 * Rows * Vectors <= kMaxSums ? Rows * Vectors : 0;

  HEADRACE_INLINE float* place_of(int i) const {
    const int v = i % Vectors;
    return memory_ + (v / kPanelVectors * Rows + i / Vectors) * kPanelColumns +
           v % kPanelVectors * kLanes;
  }

  float* __restrict memory_;
  Vec held_[Rows * Vectors];
};

template <WeightFormat Format, ByteSum Sum, int Rows, int Panels>
[[gnu::noinline]] void multiply_byte_tile(const ByteProduct& product) {
  constexpr int kVectors = Panels * kPanelVectors;
  const RoundedGroup* left = product.left;
  const uint8_t* slab = product.panels;
  const uint8_t* ahead = product.ahead;
  const int64_t stride = product.panel_stride;
  const auto words_of = [&](int v) {
    return slab + v / kPanelVectors * stride + v % kPanelVectors * kLanes * 4;
  };
  ByteTotals<Rows, kVectors, Sum == ByteSum::kFours && is_wide(Format)> totals(product.totals);
  const auto add_group = [&](int group) __attribute__((always_inline)) {
    Words sums[Rows][kVectors];
    for (int64_t line = 0; line < product.ahead_lines; ++line) {
#pragma GCC unroll 4
      for (int s = 0; s < Panels; ++s) {
        __builtin_prefetch(ahead + s * product.ahead_stride + line * kLineBytes, 0, 2);
      }
    }
    ahead += product.ahead_step;
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = repeated(left[i / kVectors].start);
    }
#pragma GCC unroll 8
    for (int line = 0; line < 8; ++line) {
      Words weights[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        weights[v] =
            line_of<Format, Sum == ByteSum::kFours>(words_of(v) + kLineBytes, 8 * group + line);
      }
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const Words codes = repeated(reinterpret_cast<const uint32_t*>(left[r].codes)[line]);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = add_products<Sum>(sums[r][v], weights[v], codes);
        }
      }
    }
    Vec scales[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      scales[v] = half_of(same_bits<Vec>(load_words(words_of(v))), group);
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vec scale(left[r].scale);
      const Vec shift(left[r].shift);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        totals.add(r * kVectors + v, fmadd(same_bits<Vec>(sums[r][v]), scale, shift), scales[v]);
      }
    }
    left += Rows;
  };
  for (int64_t count = product.slabs; count > 0; --count) {
    if constexpr (!is_wide(Format)) {
      add_group(0);
      add_group(1);
    } else {
#pragma GCC unroll 1
      for (int group = 0; group < 2; ++group) add_group(group);
    }
    slab += slab_bytes(Format);
  }
  totals.finish();
}

template <WeightFormat Format, ByteSum Sum, int Rows>
void multiply_byte_panels_of(const ByteProduct& whole, int64_t panels) {
  if (panels == kByteTilePanels) {
    multiply_byte_tile<Format, Sum, Rows, kByteTilePanels>(whole);
    return;
  }
  for (ByteProduct product = whole; panels > 0; --panels) {
    multiply_byte_tile<Format, Sum, Rows, 1>(product);
    product.panels += product.panel_stride;
    product.ahead += product.ahead_stride;
    product.totals += Rows * kPanelColumns;
  }
}

template <WeightFormat Format, ByteSum Sum, int MostRows>
void multiply_byte_panels(const ByteProduct& product, int64_t rows, int64_t panels) {
  static constexpr auto kByRows = []<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array{multiply_byte_panels_of<Format, Sum, Index + 1>...};
  }(std::make_integer_sequence<int, MostRows>());
  kByRows[rows - 1](product, panels);
}

}  // namespace headrace::cpu::HEADRACE_ISA
