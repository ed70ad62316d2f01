#pragma once

#include <numeric>

#include "formats/slabs.h"

// The layouts of pre-quantised checkpoints, whose config says how many weights share a scale. A
// matrix of [outputs, inputs] is its checkpoint's tensors as they are, end to end:
//
//          FP8                       AWQ                     GPTQ
//   codes  E4M3 [outputs, inputs]    [inputs, outputs / 8]   [inputs / 8, outputs]
//   zeros                            [groups, outputs / 8]   [groups, outputs / 8]
//   order                                                    each input's group, if it is reordered
//   scales [outputs / rows, groups]  [groups, outputs]       [groups, outputs]
//
// A weight is its code, less its zero, times its scale. A 32-bit word holds eight codes or zeros
// from its low bits up, and AWQ has the even ones first. Inputs come in multiples of 8, and so do
// the outputs of four-bit codes. The last group may be short.
//
// A CPU multiplies them *packed*: in panels of 16 outputs, each a run of slabs that lie within one
// group. A slab's first cache line has the 16 scales in fp32, with a zero in the last four bits,
// which a 16-bit scale leaves free. Each further line has GPTQ's words for 8 inputs, or twice 16
// pairs of FP8 codes. Reordered inputs are sorted by group, and that order follows the last panel.
// The padding holds anything.
namespace headrace {

HEADRACE_ANYWHERE constexpr bool has_nibbles(WeightFormat format) {
  return storage_of(format) == Storage::kNibbles;
}

HEADRACE_ANYWHERE constexpr bool is_grouped(WeightFormat format) {
  return storage_of(format) == Storage::kBlocks || has_nibbles(format);
}

// Whether a word's eight codes are of neighbouring outputs, and not of neighbouring inputs.
HEADRACE_ANYWHERE constexpr bool packs_outputs(WeightFormat format) {
  return format == WeightFormat::kAwq;
}

// The first bit of one of a word's eight values.
HEADRACE_ANYWHERE constexpr uint32_t nibble_shift(WeightFormat format, uint32_t index) {
  return 4 * (packs_outputs(format) ? index / 2 + index % 2 * 4 : index);
}

// The eight zero points that a stored word stands for.
HEADRACE_ANYWHERE constexpr uint32_t zero_points(uint32_t word, ZeroOffset offset) {
  if (offset == ZeroOffset::kNone) return word;
  // A top bit that is kept out of the sum stops the carry.
  const uint32_t tops = offset == ZeroOffset::kEach ? word & 0x88888888U : 0;
  return (word - tops + 0x11111111U) ^ tops;
}

HEADRACE_ANYWHERE int64_t groups_in(const Quantisation& matrix) {
  return (matrix.cols + matrix.grouping.depth - 1) / matrix.grouping.depth;
}

// Where each tensor starts, in bytes.
struct GroupedParts {
  int64_t zeros, order, scales, end;
};

HEADRACE_ANYWHERE GroupedParts parts_of(const Quantisation& matrix) {
  const Grouping& grouping = matrix.grouping;
  const bool nibbles = has_nibbles(matrix.format);
  const int64_t count = (matrix.rows + grouping.rows - 1) / grouping.rows * groups_in(matrix);
  const int64_t zeros = matrix.rows * matrix.cols / (nibbles ? 2 : 1);
  const int64_t order = zeros + (nibbles ? count / 2 : 0);
  const int64_t scales = order + (grouping.is_reordered ? 4 * matrix.cols : 0);
  return {zeros, order, scales, scales + count * (grouping.scale_type == DType::kF32 ? 4 : 2)};
}

inline constexpr int64_t kMaxPackedDepth = 128;

struct Packing {
  explicit Packing(const Quantisation& matrix)
      : depth(std::gcd(int64_t{matrix.grouping.depth}, kMaxPackedDepth)),
        slabs((matrix.cols + depth - 1) / depth),
        slab_bytes((1 + depth / (has_nibbles(matrix.format) ? 8 : 4)) * kLineBytes),
        panel_bytes(slabs * slab_bytes),
        order(padded_for_panels(matrix.rows) / kPanelColumns * panel_bytes),
        end(order + (matrix.grouping.is_reordered ? 4 * matrix.cols : 0)) {}

  int64_t depth;  // Of a slab.
  int64_t slabs;  // In a panel.
  int64_t slab_bytes;
  int64_t panel_bytes;
  int64_t order;
  int64_t end;  // Never less than the checkpoint's bytes.
};

// Of a quantised matrix in any format.
inline int64_t bytes_of(const Quantisation& matrix) {
  if (!is_grouped(matrix.format)) return quantised_bytes(matrix.format, matrix.rows, matrix.cols);
  return matrix.grouping.is_packed ? Packing(matrix).end : parts_of(matrix).end;
}

}  // namespace headrace
