#pragma once

#include "formats/weight_format.h"

// The layouts of quantised weights. They are the same for every CPU and for CUDA, and quantised
// model folders hold them.
//
// A weight is a code times the scale of its group, which is 32 neighbours along the sum. In
// Storage::kSlabs, a panel of 16 outputs is a run of slabs, each 64 deep. A slab's cache lines have
// a 32-bit word for each output:
//
//   line 0          the bf16 scales of its two groups
//   line 1 + i      a byte for each of the codes 4i to 4i + 3
//
// An int8 code is its value plus 128, an FP6 code is OCP's E2M3, and an int4 code picks one of its
// descriptor's levels. Narrow codes lie in the low bits of their bytes, and the last lines are
// stored in the top bits of the others. FP6 stores 12: the codes of line 12 + j lie in lines j,
// 4 + j and 8 + j, from low to high. Outputs and depth are padded as if with zeros.
//
// Storage::kRows is MXFP4 as its checkpoints have it: rows of E2M1 codes, low nibble first, and
// apart from them a byte for each group, which stands for 2^(byte - 127).
namespace headrace {

inline constexpr int64_t kGroupDepth = 32;
inline constexpr int64_t kSlabDepth = 64;

HEADRACE_ANYWHERE int64_t slabs_in(int64_t depth) { return (depth + kSlabDepth - 1) / kSlabDepth; }

// How codes of a width below 8 share a slab's bytes. The codes of line `stored + j` are cut into
// parts of `spare_bits`, of which part p lies above the code of line `j + p * folded`.
struct Folding {
  HEADRACE_ANYWHERE constexpr explicit Folding(WeightFormat format)
      : bits(describe(format).code_bits),
        spare_bits(8 - bits),
        stored(2 * bits),
        folded(16 - stored) {}

  int bits, spare_bits;
  int stored, folded;  // Lines.
};

// What 16 outputs take for 64 steps of the sum.
HEADRACE_ANYWHERE constexpr int64_t slab_bytes(WeightFormat format) {
  return (Folding(format).stored + (storage_of(format) == Storage::kSlabs ? 1 : 0)) * kLineBytes;
}

// Also where a row starts, if it is the first of a panel.
HEADRACE_ANYWHERE int64_t quantised_bytes(WeightFormat format, int64_t rows, int64_t cols) {
  if (storage_of(format) != Storage::kSlabs) return rows * cols * describe(format).code_bits / 8;
  return padded_for_panels(rows) / kPanelColumns * slabs_in(cols) * slab_bytes(format);
}

// Every code is a whole number of these.
HEADRACE_ANYWHERE constexpr float unit_of(WeightFormat format) {
  return 1.0F / static_cast<float>(1 << describe(format).fraction_bits);
}

// The units in a float with two bits of exponent, and this many of fraction.
HEADRACE_ANYWHERE constexpr int units_of_float(int code, int fraction_bits) {
  const int one = 1 << fraction_bits;
  const int exponent = (code >> fraction_bits) & 3;
  const int size = exponent == 0 ? code % one : (one + code % one) << (exponent - 1);
  return (code & (4 * one)) != 0 ? -size : size;
}

HEADRACE_ANYWHERE constexpr int units_of(WeightFormat format, int code) {
  const FormatDescriptor own = describe(format);
  if (own.has_levels()) return own.levels[code & 15];
  if (own.fraction_bits > 0) return units_of_float(code, own.fraction_bits);
  return (code & ((1 << own.code_bits) - 1)) - (1 << (own.code_bits - 1));
}

// These two bound what values are rounded to.
HEADRACE_ANYWHERE constexpr float largest_value(WeightFormat format) {
  const FormatDescriptor own = describe(format);
  const int code = (1 << (own.code_bits - (own.fraction_bits > 0 ? 1 : 0))) - 1;
  return static_cast<float>(units_of(format, code)) * unit_of(format);
}

HEADRACE_ANYWHERE constexpr float lowest_value(WeightFormat format) {
  return describe(format).has_levels() ? describe(format).levels[0] : -largest_value(format);
}

// The bf16 of an MXFP4 scale. The least is subnormal, and the greatest stands for NaN.
HEADRACE_ANYWHERE uint32_t bits_of_power(uint32_t byte) {
  return (byte << 7) | (byte == 0 || byte == 255 ? 0x40 : 0);
}

struct CodedWeight {
  int units = 0;
  uint32_t scale_bits = 0;  // bf16
};

template <WeightFormat Format>
HEADRACE_ANYWHERE CodedWeight weight_at(const QuantisedMatrix& matrix, int64_t row, int64_t col) {
  if (storage_of(Format) == Storage::kRows) {
    const int64_t index = row * matrix.cols + col;
    return {units_of(Format, matrix.data[index / 2] >> (index % 2 * 4)),
            bits_of_power(matrix.scales[index / kGroupDepth])};
  }
  constexpr Folding kFold(Format);
  const int64_t slab = row / kPanelColumns * slabs_in(matrix.cols) + col / kSlabDepth;
  const uint8_t* word = matrix.data + slab * slab_bytes(Format) + row % kPanelColumns * 4;
  const uint8_t* scale = word + col % kSlabDepth / kGroupDepth * 2;
  const uint32_t scale_bits = scale[0] | (scale[1] << 8);
  const uint8_t* codes = word + kLineBytes + col % 4;
  int64_t line = col % kSlabDepth / 4;
  if (kFold.folded == 0 || line < kFold.stored) {
    return {units_of(Format, codes[line * kLineBytes]), scale_bits};
  }
  int code = 0;
  for (int low = 0; low < kFold.bits; low += kFold.spare_bits, line += kFold.folded) {
    code |= codes[(line - kFold.stored) * kLineBytes] >> kFold.bits << low;
  }
  return {units_of(Format, code), scale_bits};
}

}  // namespace headrace
