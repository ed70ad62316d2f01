#pragma once

#include "kernels/cpu/matmul/byte_tile.h"

// The register tiles for pre-quantised checkpoints. A slab's sum is formed alone, then scaled and
// added to the total, so a row's bits depend neither on the other rows nor on how the depth is cut
// into runs.
namespace headrace::cpu::HEADRACE_ISA {

// Some slabs of some panels.
struct SlabRun {
  const uint8_t* panels;
  int64_t panel_stride;
  int64_t slabs;
  int64_t depth;  // Of each.
  // For each line of a panel, one is fetched from here, which then moves on by `ahead_step` bytes.
  const uint8_t* ahead = panels;
  int64_t ahead_step = 0;

  SlabRun from_panel(int64_t panel) const {
    const int64_t offset = panel * panel_stride;
    return {panels + offset, panel_stride, slabs, depth, ahead + offset, ahead_step};
  }
};

// Four-bit codes.

// 32 inputs of a row, in int8.
struct NibbleGroup {
  uint32_t codes[kGroupDepth / 4];  // Of each eight, the even ones and then the odd ones.
  float scale;
  float sum;  // Negated, of its slab up to here. It is what a zero point multiplies.
};

HEADRACE_INLINE void round_for_nibbles(const Bf16* from, int64_t count, float sum_before,
                                       NibbleGroup& group) {
  using Codes [[gnu::vector_size(16)]] = uint8_t;
  RoundedGroup rounded;
  round_group(from, count, 1, 1, rounded);
  for (int64_t half = 0; half < 2; ++half) {
    const auto codes = load_bits<Codes>(rounded.codes + 16 * half);
    const Codes sorted =
        __builtin_shufflevector(codes, codes, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    std::memcpy(group.codes + 4 * half, &sorted, sizeof(sorted));
  }
  group.scale = rounded.scale;
  group.sum = sum_before + (std::bit_cast<float>(rounded.start) - kSumBase) * rounded.scale;
}

// Without VNNI a group is summed in 16 bits, which hold 16 x 15 x 127.
template <ByteSum Sum>
HEADRACE_INLINE Words add_nibble_products(Words sums, Words weights, Words codes) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  if constexpr (Sum == ByteSum::kPairs) {
    using Shorts [[gnu::vector_size(kLanes * 4)]] = int16_t;
    Shorts pairs;
    asm("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(weights), "v"(codes));
    pairs += same_bits<Shorts>(sums);
    // GCC would regroup a whole group's additions, and spill their terms.
    asm("" : "+v"(pairs));
    return same_bits<Words>(pairs);
  }
#endif
  return add_products<Sum>(sums, weights, codes);
}

template <ByteSum Sum>
HEADRACE_INLINE Vec nibble_sum(Words sums) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  if constexpr (Sum == ByteSum::kPairs) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "vm"(repeated(0x00010001)));
  }
#endif
  return floats_of(sums);
}

// `left` is [group][row], and `totals` is [panel][row][16].
template <ByteSum Sum, int Rows, int Panels>
[[gnu::noinline]] void multiply_nibble_tile(const SlabRun& run, const NibbleGroup* left,
                                            float* __restrict totals) {
  constexpr int kVectors = Panels * kPanelVectors;
  const uint8_t* line = run.panels;
  const uint8_t* ahead = run.ahead;
  const int64_t stride = run.panel_stride;
  const int64_t ahead_step = run.ahead_step;
  const auto words_of = [stride](const uint8_t* start, int v) {
    return load_words(start + v / kPanelVectors * stride + v % kPanelVectors * kLanes * 4);
  };
  const auto move_on = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int s = 0; s < Panels; ++s) __builtin_prefetch(ahead + s * stride, 0, 2);
    ahead += ahead_step;
    line += kLineBytes;
  };
  for (int64_t slabs = run.slabs; slabs > 0; --slabs) {
    const uint8_t* header = line;
    move_on();
    Vec scaled[Rows * kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i) scaled[i] = Vec(0);
#pragma GCC unroll 1
    for (int64_t depth = run.depth; depth > 0; depth -= kGroupDepth, left += Rows) {
      Words sums[Rows * kVectors] = {};
#pragma GCC unroll 8
      for (int step = 0; step < 8; ++step) {
        Words weights[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          weights[v] = (words_of(line, v) >> (step % 2 * 4)) & 0x0f0f0f0fU;
        }
#pragma GCC unroll 32
        for (int i = 0; i < Rows * kVectors; ++i) {
          sums[i] = add_nibble_products<Sum>(sums[i], weights[i % kVectors],
                                             repeated(left[i / kVectors].codes[step]));
        }
        if (step % 2 == 1) move_on();
      }
#pragma GCC unroll 32
      for (int i = 0; i < Rows * kVectors; ++i) {
        scaled[i] = fmadd(nibble_sum<Sum>(sums[i]), Vec(left[i / kVectors].scale), scaled[i]);
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVectors; ++i) {
      const int row = i / kVectors;
      const int v = i % kVectors;
      const Words words = words_of(header, v);
      float* total =
          totals + (v / kPanelVectors * Rows + row) * kPanelColumns + v % kPanelVectors * kLanes;
      const Vec sum = fmadd(floats_of(words & 15), Vec(left[row - Rows].sum), scaled[i]);
      fmadd(sum, scales_in(words), Vec::loadu(total)).store(total);
    }
  }
}

// One row waits for memory, which serves several streams faster than one.
inline constexpr int kNibbleRowPanels = std::max(kByteTilePanels, 2);

template <ByteSum Sum, int Rows>
void multiply_nibbles_of(const SlabRun& run, int64_t panels, const NibbleGroup* left,
                         float* totals) {
  constexpr int kMost = Rows == 1 ? kNibbleRowPanels : std::min(kByteTilePanels, 2);
  static constexpr std::array kTiles = {multiply_nibble_tile<Sum, Rows, 1>,
                                        multiply_nibble_tile<Sum, Rows, std::min(kMost, 2)>,
                                        multiply_nibble_tile<Sum, Rows, kMost>};
  for (int64_t panel = 0; panel < panels; panel += kMost) {
    kTiles[std::min<int64_t>(panels - panel, kMost) - 1](run.from_panel(panel), left,
                                                         totals + panel * Rows * kPanelColumns);
  }
}

template <ByteSum Sum>
void multiply_nibble_panels(const SlabRun& run, int64_t rows, int64_t panels,
                            const NibbleGroup* left, float* totals) {
  static constexpr auto kByRows = []<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array{multiply_nibbles_of<Sum, Index + 1>...};
  }(std::make_integer_sequence<int, kByteTileRows>());
  kByRows[rows - 1](run, panels, left, totals);
}

// FP8, which bf16 holds exactly. It is multiplied as that is, with the inputs as they are.

using Fp8Element = Bf16Dot::Element;
// The words that a line of codes makes for each output, and that half a line does.
inline constexpr int kFp8LineWords = 4 / Bf16Dot::kPerWord;
inline constexpr int kFp8PairWords = kFp8LineWords / 2;

HEADRACE_INLINE Vec fp8_words_at(const uint8_t* line, int word, int vector) {
  return words_of_fp8(load_bits<Halves>(line + word / kFp8PairWords * sizeof(Halves)),
                      word % kFp8PairWords, vector);
}

// Adds a slab's sums, which are [panel][row][16] as `totals` is.
HEADRACE_INLINE void add_scaled(const float* sums, const uint8_t* header, int64_t panel_stride,
                                int64_t panels, int64_t rows, float* totals) {
  for (int64_t panel = 0; panel < panels; ++panel, header += panel_stride) {
    for (int64_t row = 0; row < rows; ++row, sums += kPanelColumns, totals += kPanelColumns) {
#pragma GCC unroll 4
      for (int64_t at = 0; at < kPanelColumns; at += kLanes) {
        fmadd(load(sums + at), Vec::loadu(header + 4 * at), load(totals + at)).store(totals + at);
      }
    }
  }
}

// One row, of words, decodes in registers.
template <int Panels>
[[gnu::noinline]] void multiply_fp8_row(const SlabRun& run, const float* left, float* totals) {
  const uint8_t* line = run.panels;
  const int64_t stride = run.panel_stride;
  const int64_t lead = run.ahead - line;
  for (int64_t slabs = run.slabs; slabs > 0; --slabs) {
    const uint8_t* header = line;
    Vec sums[Panels * kPanelVectors];
#pragma GCC unroll 16
    for (int i = 0; i < Panels * kPanelVectors; ++i) sums[i] = Vec(0);
#pragma GCC unroll 4
    for (int s = 0; s < Panels; ++s) __builtin_prefetch(line + lead + s * stride, 0, 2);
    line += kLineBytes;
#pragma GCC unroll 1
    for (int64_t depth = run.depth; depth > 0; depth -= 4, line += kLineBytes) {
#pragma GCC unroll 4
      for (int step = 0; step < kFp8LineWords; ++step, ++left) {
#pragma GCC unroll 4
        for (int s = 0; s < Panels; ++s) {
          if (step == 0) __builtin_prefetch(line + lead + s * stride, 0, 2);
#pragma GCC unroll 4
          for (int v = 0; v < kPanelVectors; ++v) {
            Vec& sum = sums[s * kPanelVectors + v];
            sum = Bf16Dot::multiply_add(Vec(*left), fp8_words_at(line + s * stride, step, v), sum);
          }
        }
      }
    }
    alignas(64) float stored[Panels * kPanelColumns];
#pragma GCC unroll 16
    for (int i = 0; i < Panels * kPanelVectors; ++i) sums[i].store(stored + i * kLanes);
    add_scaled(stored, header, stride, Panels, 1, totals);
  }
}

// More rows share a panel's slab as words, and multiply_panels adds its terms in the same order.
inline void expand_fp8(const uint8_t* slab, int64_t depth, const uint8_t* ahead, float* to) {
  for (int64_t at = kLineBytes; depth > 0; depth -= 4, at += kLineBytes) {
    __builtin_prefetch(ahead + at, 0, 2);
#pragma GCC unroll 4
    for (int step = 0; step < kFp8LineWords; ++step, to += kPanelColumns) {
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v) {
        fp8_words_at(slab + at, step, v).store(to + v * kLanes);
      }
    }
  }
}

}  // namespace headrace::cpu::HEADRACE_ISA
