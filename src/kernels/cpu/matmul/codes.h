#pragma once

#include "kernels/cpu/matmul/codecs.h"

// How stored codes become the bytes that are multiplied.
namespace headrace::cpu::HEADRACE_ISA {

// Line `line` of the codes that start at `codes`, as bytes with an offset.
template <WeightFormat Format, bool Vbmi = false>
HEADRACE_INLINE Words line_of(const uint8_t* codes, int64_t line) {
  const auto stored = [codes](int64_t index) { return load_words(codes + index * kLineBytes); };
  constexpr Folding kFold(Format);
  if (kFold.folded == 0 || line < kFold.stored) {
    return Codec<Format>::template bytes_of<Vbmi>(stored(line));
  }
  line -= kFold.stored;
  Words joined = stored(line) >> kFold.bits;
#pragma GCC unroll 4
  for (int low = kFold.spare_bits; low < kFold.bits; low += kFold.spare_bits) {
    const uint32_t mask = ((1U << low) - 1) * 0x01010101U;
    line += kFold.folded;
    joined = (joined & mask) | ((stored(line) >> (kFold.bits - low)) & ~mask);
  }
  return Codec<Format>::template bytes_of<Vbmi>(joined);
}

// An expanded slab is laid out as one of int8, but has the offset of its own format.
inline constexpr WeightFormat kExpandedFormat = WeightFormat::kInt8;
inline constexpr int64_t kExpandedSlabBytes = slab_bytes(kExpandedFormat);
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
template <WeightFormat Format>
void expand_rows(const QuantisedMatrix& weights, int64_t row, int64_t first_slab, int64_t slabs,
                 uint8_t* to) {
  static constexpr auto kUnits =
      make_table([](int code) { return kNarrowOffset + units_of(Format, code); });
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
template <WeightFormat Format>
void expand(const QuantisedMatrix& weights, int64_t row, int64_t first_slab, int64_t slabs,
            uint8_t* to) {
  if constexpr (storage_of(Format) == Storage::kRows) {
    expand_rows<Format>(weights, row, first_slab, slabs, to);
  } else {
    constexpr int64_t kBytes = slab_bytes(Format);
    const uint8_t* from =
        weights.data + quantised_bytes(Format, row, weights.cols) + first_slab * kBytes;
    for (int64_t slab = 0; slab < slabs; ++slab, from += kBytes, to += kExpandedSlabBytes) {
      std::memcpy(to, from, kLineBytes);
      for (int64_t at = kLineBytes; at < 2 * kLineBytes; at += kLanes * 4) {
#pragma GCC unroll 16
        for (int64_t line = 0; line < 16; ++line) {
          store_words(to + at + line * kLineBytes, line_of<Format>(from + at, line));
        }
      }
    }
  }
}

}  // namespace headrace::cpu::HEADRACE_ISA
