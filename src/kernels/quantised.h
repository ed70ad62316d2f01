#pragma once

#include "kernels/matrix.h"
#include "kernels/panels.h"

// The layouts of quantised weights. They are the same for every CPU and for CUDA, and quantised
// model folders hold them.
//
// A weight is a code times the scale of its group, which is 32 neighbours along the sum. In int8
// and FP6, a panel of 16 outputs is a run of slabs, each 64 deep. A slab's cache lines have a
// 32-bit word for each output:
//
//   line 0          the bf16 scales of its two groups
//   line 1 + i      a byte for each of the codes 4i to 4i + 3
//
// An int8 code is its value plus 128. An FP6 code is OCP's E2M3, in the low bits of its byte, and
// only 12 such lines are stored: the codes of line 12 + j lie in the top two bits of lines j, 4 + j
// and 8 + j, from low to high. Outputs and depth are padded with zeros.
//
// MXFP4 is as its checkpoints have it: rows of E2M1 codes, low nibble first, and apart from them a
// byte for each group, which stands for 2^(byte - 127).
namespace headrace {

inline constexpr int64_t kGroupDepth = 32;
inline constexpr int64_t kSlabDepth = 64;

// GPTQ's first format stores each zero point less one. Writers differ where a zero point is 0.
enum class ZeroOffset : uint8_t {
  kNone,
  kEach,  // It wraps round to 15.
  kWord,  // It also borrows from the next in its word.
};

// Of the formats in kernels/grouped.h.
struct Grouping {
  // The inputs and the outputs that share a scale. The first is a multiple of kGroupDepth.
  int32_t depth = 0;
  int32_t rows = 1;
  DType scale_type = DType::kF16;
  ZeroOffset zero_offset = ZeroOffset::kNone;
  bool is_reordered = false;  // A group's inputs are not neighbours.
  bool is_packed = false;
};

struct QuantisedMatrix {
  WeightFormat format = WeightFormat::kInt8;
  int64_t rows = 0;  // Outputs.
  int64_t cols = 0;
  uint8_t* data = nullptr;
  const uint8_t* scales = nullptr;  // Of MXFP4.
  Grouping grouping;
};

HEADRACE_ANYWHERE int64_t slabs_in(int64_t depth) { return (depth + kSlabDepth - 1) / kSlabDepth; }

// What 16 outputs take for 64 steps of the sum.
HEADRACE_ANYWHERE int64_t slab_bytes(WeightFormat format) {
  if (format == WeightFormat::kMxfp4) return 8 * kLineBytes;
  return (format == WeightFormat::kInt8 ? 17 : 13) * kLineBytes;
}

// Also where a row starts, if it is the first of a panel.
HEADRACE_ANYWHERE int64_t quantised_bytes(WeightFormat format, int64_t rows, int64_t cols) {
  if (format == WeightFormat::kMxfp4) return rows * cols / 2;
  if (format == WeightFormat::kMxfp4Scales) return rows * cols;
  return padded_for_panels(rows) / kPanelColumns * slabs_in(cols) * slab_bytes(format);
}

// Every code is a whole number of these.
HEADRACE_ANYWHERE float unit_of(WeightFormat format) {
  if (format == WeightFormat::kInt8) return 1;
  return format == WeightFormat::kFp6 ? 0.125F : 0.5F;
}

// The units in a float with two bits of exponent, and this many of fraction.
HEADRACE_ANYWHERE constexpr int units_of_float(int code, int fraction_bits) {
  const int one = 1 << fraction_bits;
  const int exponent = (code >> fraction_bits) & 3;
  const int size = exponent == 0 ? code % one : (one + code % one) << (exponent - 1);
  return (code & (4 * one)) != 0 ? -size : size;
}

// The bf16 of an MXFP4 scale. The least is subnormal, and the greatest stands for NaN.
HEADRACE_ANYWHERE uint32_t bits_of_power(uint32_t byte) {
  return (byte << 7) | (byte == 0 || byte == 255 ? 0x40 : 0);
}

struct CodedWeight {
  int units = 0;
  uint32_t scale_bits = 0;  // bf16
};

HEADRACE_ANYWHERE CodedWeight weight_at(const QuantisedMatrix& matrix, int64_t row, int64_t col) {
  if (matrix.format == WeightFormat::kMxfp4) {
    const int64_t index = row * matrix.cols + col;
    return {units_of_float(matrix.data[index / 2] >> (index % 2 * 4), 1),
            bits_of_power(matrix.scales[index / kGroupDepth])};
  }
  const int64_t slab = row / kPanelColumns * slabs_in(matrix.cols) + col / kSlabDepth;
  const uint8_t* word = matrix.data + slab * slab_bytes(matrix.format) + row % kPanelColumns * 4;
  const uint8_t* scale = word + col % kSlabDepth / kGroupDepth * 2;
  const uint32_t scale_bits = scale[0] | (scale[1] << 8);
  const uint8_t* codes = word + kLineBytes + col % 4;
  const int64_t line = col % kSlabDepth / 4;
  if (matrix.format == WeightFormat::kInt8) return {codes[line * kLineBytes] - 128, scale_bits};
  if (line < 12) return {units_of_float(codes[line * kLineBytes], 3), scale_bits};
  int code = 0;
  for (int part = 0; part < 3; ++part) {
    code |= codes[(line - 12 + int64_t{4} * part) * kLineBytes] >> 6 << (2 * part);
  }
  return {units_of_float(code, 3), scale_bits};
}

// CUDA's product takes this many rows. More are multiplied by cuBLAS, with widened weights.
inline constexpr int64_t kGpuQuantisedRows = 64;

// out = a W^T + bias + addend
struct QuantisedProductArgs {
  Matrix a;  // bf16
  QuantisedMatrix weights;
  Matrix out;
  Matrix addend;  // May be `out`.
  Matrix bias;
};

struct WidenArgs {
  QuantisedMatrix weights;
  Matrix out;
  const int64_t* rows = nullptr;  // Which of them each row of `out` gets. By default, its own.
};

}  // namespace headrace
