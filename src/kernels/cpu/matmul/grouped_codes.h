#pragma once

#include "kernels/cpu/matmul/codes.h"

// From the layouts of pre-quantised checkpoints to the packed one, and to values.
namespace headrace::cpu::HEADRACE_ISA {

using Octet [[gnu::vector_size(32)]] = uint32_t;  // A word for each of half a panel's outputs.
using Halves [[gnu::vector_size(32)]] = int16_t;  // Half a word for each of a whole panel's.

// As many as one cache line of AWQ's codes reaches.
inline constexpr int64_t kBlockPanels = 8;

// Bytes from `count` on are zeros.
template <class T>
HEADRACE_INLINE T load_bits(const void* from, int64_t count = sizeof(T)) {
  T bits{};
  count >= int64_t{sizeof(T)} ? std::memcpy(&bits, from, sizeof(T))
                              : std::memcpy(&bits, from, count);
  return bits;
}

// Subnormal fp16 is kept, whatever the thread's mode.
HEADRACE_INLINE Vec floats_of_fp16(Halves halves, [[maybe_unused]] int vector) {
#ifdef CPU_CAPABILITY_AVX512
  return _mm512_cvtph_ps(same_bits<__m256i>(halves));
#elif defined(CPU_CAPABILITY_AVX2)
  const auto both = same_bits<__m256i>(halves);
  return _mm256_cvtph_ps(vector == 0 ? _mm256_castsi256_si128(both)
                                     : _mm256_extracti128_si256(both, 1));
#else
  float values[kLanes];
  for (int64_t i = 0; i < kLanes; ++i) {
    values[i] = c10::Half(halves[vector * kLanes + i], c10::Half::from_bits());
  }
  return Vec::loadu(values);
#endif
}

// The first or the second E4M3 code of each pair, as an fp16 that is this many times smaller.
inline constexpr float kFp8Shortfall = 256;

HEADRACE_INLINE Halves fp16_of_fp8(Halves pairs, int second) {
  return ((second == 0 ? pairs << 8 : pairs) >> 1) & static_cast<int16_t>(0xbf80);
}

// The words that Bf16Dot multiplies, of the same size, from a pair of codes for each of a panel's
// outputs. Where a word is one value, `step` picks it.
HEADRACE_INLINE Vec words_of_fp8(Halves pairs, [[maybe_unused]] int step,
                                 [[maybe_unused]] int vector) {
#ifdef __AVX512BF16__
  using Shorts [[gnu::vector_size(64)]] = uint16_t;
  static constexpr auto kSubnormal = [] {
    std::array<uint16_t, 32> table{};
    for (int code = 0; code < 8; ++code) {
      table[code] = std::bit_cast<uint32_t>(static_cast<float>(code) / 512 / kFp8Shortfall) >> 16;
    }
    return table;
  }();
  const __m512i codes = _mm512_cvtepi8_epi16(same_bits<__m256i>(pairs));
  const Shorts normal = ((same_bits<Shorts>(codes) & 0x7f) << 4) + ((120 - 8) << 7);
  const __m512i sizes = _mm512_mask_permutexvar_epi16(
      same_bits<__m512i>(normal), _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78)), codes,
      load_bits<__m512i>(kSubnormal.data()));
  return same_bits<Vec>(same_bits<Words>(sizes) | (same_bits<Words>(codes) & 0x80008000U));
#else
  return floats_of_fp16(fp16_of_fp8(pairs, step), vector);
#endif
}

HEADRACE_INLINE Vec scales_in(Words header) { return same_bits<Vec>(header & ~15U); }

HEADRACE_INLINE Vec floats_of(Words numbers) {
  return at::vec::convert<float>(same_bits<IntVec>(numbers));
}

inline float fp8_scale(const QuantisedMatrix& weights, const uint8_t* scales, int64_t index) {
  const DType type = weights.grouping.scale_type;
  if (type == DType::kF32) return load_bits<float>(scales + 4 * index);
  const auto bits = load_bits<uint16_t>(scales + 2 * index);
  if (type == DType::kF16) return c10::Half(bits, c10::Half::from_bits());
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// The inputs by group, or nothing if they are in order. Opening a model checks the groups, and this
// stays in bounds even if the file has changed since.
inline std::vector<int32_t> sort_inputs(const QuantisedMatrix& weights) {
  if (!weights.grouping.is_reordered) return {};
  const uint8_t* groups = weights.data + parts_of(weights).order;
  std::vector<int32_t> order(weights.cols);
  std::vector<int64_t> filled(groups_in(weights));
  for (int64_t col = 0; col < weights.cols; ++col) {
    const int64_t group =
        std::min<int64_t>(load_bits<uint32_t>(groups + 4 * col), std::ssize(filled) - 1);
    const int64_t place = group * weights.grouping.depth + filled[group]++;
    order[std::min(place, weights.cols - 1)] = static_cast<int32_t>(col);
  }
  return order;
}

// Swaps the rows of a square of 8 x 8 nibbles with its columns, in each lane.
HEADRACE_INLINE void transpose_nibbles(Octet (&rows)[8]) {
  constexpr uint32_t kMasks[] = {0x0f0f0f0f, 0x00ff00ff, 0x0000ffff};
#pragma GCC unroll 24
  for (int i = 0; i < 24; ++i) {
    const int distance = 1 << (i / 8);
    if ((i % 8 & distance) != 0) continue;
    const Octet change = ((rows[i % 8] >> (4 * distance)) ^ rows[i % 8 + distance]) & kMasks[i / 8];
    rows[i % 8] ^= change << (4 * distance);
    rows[i % 8 + distance] ^= change;
  }
}

HEADRACE_INLINE void transpose_octets(const Octet (&from)[8], Octet (&to)[8]) {
  Octet quads[8];
#pragma GCC unroll 2
  for (int i = 0; i < 8; i += 4) {
    const Octet a = __builtin_shufflevector(from[i], from[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    const Octet b = __builtin_shufflevector(from[i], from[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    const Octet c = __builtin_shufflevector(from[i + 2], from[i + 3], 0, 8, 1, 9, 4, 12, 5, 13);
    const Octet d = __builtin_shufflevector(from[i + 2], from[i + 3], 2, 10, 3, 11, 6, 14, 7, 15);
    quads[i] = __builtin_shufflevector(a, c, 0, 1, 8, 9, 4, 5, 12, 13);
    quads[i + 1] = __builtin_shufflevector(a, c, 2, 3, 10, 11, 6, 7, 14, 15);
    quads[i + 2] = __builtin_shufflevector(b, d, 0, 1, 8, 9, 4, 5, 12, 13);
    quads[i + 3] = __builtin_shufflevector(b, d, 2, 3, 10, 11, 6, 7, 14, 15);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    to[i] = __builtin_shufflevector(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    to[i + 4] = __builtin_shufflevector(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// Packs a block of up to kBlockPanels neighbouring panels.
class BlockPacker {
 public:
  // `order` is null, or what sort_inputs gives.
  BlockPacker(const QuantisedMatrix& weights, const int32_t* order, int64_t first_panel,
              int64_t panels)
      : weights_(weights),
        order_(order),
        row_(first_panel * kPanelColumns),
        rows_(std::min(panels * kPanelColumns, weights.rows - row_)) {}

  void pack(int64_t first_slab, int64_t slabs, uint8_t* to, int64_t panel_stride) const {
    for (int64_t slab = first_slab; slab < first_slab + slabs; ++slab, to += packing_.slab_bytes) {
      const int64_t first = slab * packing_.depth;
      if (!has_nibbles(weights_.format)) {
        for (int64_t at = 0; at < rows_; at += kPanelColumns) {
          pack_fp8(row_ + at, first, to + at / kPanelColumns * panel_stride);
        }
        continue;
      }
      pack_scales(first / weights_.grouping.depth, {to, panel_stride});
      Line line{to + kLineBytes, panel_stride};
      for (int64_t col = first; col < std::min(first + packing_.depth, weights_.cols); col += 8) {
        packs_outputs(weights_.format) ? pack_awq(col, line) : pack_gptq(col, line);
        line.start += kLineBytes;
      }
    }
  }

 private:
  // Rows of a checkpoint are far apart, so no processor fetches the next ones unasked.
  static constexpr int64_t kLeadDepth = 64;

  // The same line of each panel.
  struct Line {
    uint8_t* start;
    int64_t panel_stride;

    uint8_t* at(int64_t row) const {
      return start + (row >> 4) * panel_stride + (row & (kPanelColumns - 1)) * 4;
    }
    void store(int64_t row, Octet words) const { std::memcpy(at(row), &words, sizeof(words)); }
  };

  void pack_scales(int64_t group, Line line) const {
    const int64_t first = group * weights_.rows + row_;
    const Octet shifts = packs_outputs(weights_.format) ? Octet{0, 16, 4, 20, 8, 24, 12, 28}
                                                        : Octet{0, 4, 8, 12, 16, 20, 24, 28};
    for (int64_t row = 0; row < rows_; row += kPanelColumns) {
      const uint8_t* scales = weights_.data + parts_.scales + 2 * (first + row);
      __builtin_prefetch(scales + 2 * weights_.rows);
      __builtin_prefetch(weights_.data + parts_.zeros + (first + row + weights_.rows) / 2);
      const auto halves = load_bits<Halves>(scales, 2 * (rows_ - row));
      for (int v = 0; v < kPanelVectors; ++v) {
        const Vec values = weights_.grouping.scale_type == DType::kF16
                               ? floats_of_fp16(halves, v)
                               : load(reinterpret_cast<const Bf16*>(&halves) + v * kLanes);
        values.store(line.at(row + v * kLanes));
      }
      for (int64_t at = row; at < std::min(row + kPanelColumns, rows_); at += 8) {
        const auto word = load_bits<uint32_t>(weights_.data + parts_.zeros + (first + at) / 2);
        const Octet zeros = Octet{} + zero_points(word, weights_.grouping.zero_offset);
        line.store(at, load_bits<Octet>(line.at(at)) | ((zeros >> shifts) & 15));
      }
    }
  }

  void pack_gptq(int64_t col, Line line) const {
    const int64_t stride = 4 * weights_.rows;
    const uint8_t* words = weights_.data + 4 * row_;
    if (order_ == nullptr) {
      words += col / 8 * stride;
      for (int64_t row = 0; row < rows_; row += 8) {
        __builtin_prefetch(words + kLeadDepth / 8 * stride + 4 * row);
        line.store(row, load_bits<Octet>(words + 4 * row));
      }
      return;
    }
    const uint8_t* sources[8];
    for (int i = 0; i < 8; ++i) sources[i] = words + order_[col + i] / 8 * stride;
    for (int64_t row = 0; row < rows_; row += 8) {
      Octet codes{};
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        codes |= ((load_bits<Octet>(sources[i] + 4 * row) >> (order_[col + i] & 7) * 4) & 15)
                 << (4 * i);
      }
      line.store(row, codes);
    }
  }

  void pack_awq(int64_t col, Line line) const {
    const int64_t stride = weights_.rows / 2;
    for (int64_t row = 0; row < rows_; row += 64) {
      const uint8_t* words = weights_.data + col * stride + (row_ + row) / 2;
      Octet inputs[8];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        __builtin_prefetch(words + (kLeadDepth / 2 + i) * stride + 31, 0, 2);
        inputs[i] = load_bits<Octet>(words + i * stride, (rows_ - row) / 2);
      }
      transpose_nibbles(inputs);
      Octet outputs[8];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) outputs[i] = inputs[nibble_shift(WeightFormat::kAwq, i) / 4];
      Octet turned[8];
      transpose_octets(outputs, turned);
#pragma GCC unroll 8
      for (int64_t i = 0; i < 8; ++i) {
        if (row + 8 * i < rows_) line.store(row + 8 * i, turned[i]);
      }
    }
  }

  // The tile takes the code of NaN for a number, so here it moves into the scale.
  void pack_fp8(int64_t row, int64_t first, uint8_t* to) const {
    alignas(64) float scales[kPanelColumns] = {};
    const int64_t share = weights_.grouping.rows;
    const int64_t group = first / weights_.grouping.depth;
    for (int64_t at = row, end = std::min(row + kPanelColumns, weights_.rows); at < end;) {
      const int64_t next = std::min(end, (at / share + 1) * share);
      std::fill(scales + (at - row), scales + (next - row),
                fp8_scale(weights_, weights_.data + parts_.scales, at / share * groups_ + group));
      at = next;
    }
    const uint8_t* codes = weights_.data + row * weights_.cols + first;
    for (int64_t i = 0; i < 2 * kPanelColumns; ++i) {
      __builtin_prefetch(codes + i / 2 * weights_.cols + kMaxPackedDepth + i % 2 * 64, 0, 2);
    }
    alignas(64) uint8_t lines[kMaxPackedDepth / 4][kLineBytes];
    const int64_t count = std::min(packing_.depth, weights_.cols - first) / 4;
    turn_rows(codes, weights_.cols, weights_.data + parts_.zeros, count, lines[0]);
    for (int64_t lane = 0; lane < kPanelColumns; lane += kLanes) {
      Words carries{};
      for (int64_t line = 0; line < count; ++line) {
        const Words words = load_words(lines[line] + 4 * lane);
        auto* pairs = reinterpret_cast<uint16_t*>(to + (1 + line) * kLineBytes) + lane;
        store_halves(pairs, same_bits<IntVec>(words));
        store_halves(pairs + kPanelColumns, same_bits<IntVec>(words >> 16));
        carries |= (words & 0x7f7f7f7fU) + 0x01010101U;
      }
      const Vec scale = Vec::loadu(scales + lane) * Vec(kFp8Shortfall);
      store_words(to + 4 * lane,
                  same_bits<Words>(scale) | same_bits<Words>((carries & 0x80808080U) != 0));
    }
  }

  const QuantisedMatrix& weights_;
  const int32_t* order_;
  const int64_t row_;
  const int64_t rows_;
  const Packing packing_{weights_};
  const GroupedParts parts_ = parts_of(weights_);
  const int64_t groups_ = groups_in(weights_);
};

inline void pack_groups(const QuantisedMatrix& weights, uint8_t* to) {
  const Packing packing(weights);
  const std::vector<int32_t> order = sort_inputs(weights);
  parallel_ranges(
      ceil_div(weights.rows, kPanelColumns), kBlockPanels, [&](int64_t begin, int64_t end) {
        BlockPacker(weights, order.empty() ? nullptr : order.data(), begin, end - begin)
            .pack(0, packing.slabs, to + begin * packing.panel_bytes, packing.panel_bytes);
      });
  std::ranges::copy(order, reinterpret_cast<int32_t*>(to + packing.order));
}

template <class T>
void widen_fp8_row(const QuantisedMatrix& weights, int64_t row, T* to) {
  const uint8_t* scales = weights.data + parts_of(weights).scales;
  int64_t index = row / weights.grouping.rows * groups_in(weights);
  for (int64_t first = 0; first < weights.cols; first += weights.grouping.depth) {
    const Vec scale(fp8_scale(weights, scales, index++));
    const uint8_t* codes = weights.data + row * weights.cols + first;
    const int64_t depth = std::min<int64_t>(weights.grouping.depth, weights.cols - first);
    for_each_vector(depth, [&](int64_t at, int64_t count) {
      const auto bits = same_bits<Words>(load_bytes(codes + at, count));
      const Words size = bits & 0x7f;
      // A subnormal number is the one with the next exponent, less the leading bit.
      const auto is_small = same_bits<Words>(size < 8);
      const Vec magnitude = same_bits<Vec>((size + (120U << 3) + (is_small & 8)) << 20) -
                            same_bits<Vec>(is_small & (121U << 23));
      const Words value = same_bits<Words>(magnitude) | (bits >> 7 << 31) |
                          (same_bits<Words>(size == 0x7f) & 0x7fc00000U);
      store(to + first + at, same_bits<Vec>(value) * scale, count);
    });
  }
}

// A task takes one slab of every panel, and so writes whole rows.
template <class T>
void widen_nibbles(const QuantisedMatrix& weights, const Matrix& turned) {
  const Packing packing(weights);
  const std::vector<int32_t> order = sort_inputs(weights);
  parallel_for(packing.slabs, [&](int64_t slab) {
    alignas(64) uint8_t block[kBlockPanels][(1 + kMaxPackedDepth / 8) * kLineBytes];
    const int64_t first = slab * packing.depth;
    for (int64_t row = 0; row < weights.rows; row += kBlockPanels * kPanelColumns) {
      BlockPacker(weights, order.empty() ? nullptr : order.data(), row / kPanelColumns,
                  kBlockPanels)
          .pack(slab, 1, block[0], sizeof(block[0]));
      const int64_t rows = std::min(kBlockPanels * kPanelColumns, weights.rows - row);
      for (int64_t col = 0; col < std::min(packing.depth, weights.cols - first); ++col) {
        T* to = row_of<T>(turned, order.empty() ? first + col : order[first + col]) + row;
        for_each_vector(rows, [&](int64_t at, int64_t count) {
          const uint8_t* words = block[at >> 4] + (at & (kPanelColumns - 1)) * 4;
          const Words header = load_words(words);
          const Words codes = load_words(words + (1 + col / 8) * kLineBytes) >> (col % 8 * 4);
          store(to + at, floats_of((codes & 15) - (header & 15)) * scales_in(header), count);
        });
      }
    }
  });
}

template <class T>
void widen_groups(const QuantisedMatrix& weights, const Matrix& out) {
  if (has_nibbles(weights.format)) return widen_nibbles<T>(weights, out);
  parallel_ranges(weights.rows, rows_per_task(weights.cols), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) widen_fp8_row(weights, row, row_of<T>(out, row));
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
