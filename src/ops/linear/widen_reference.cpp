#include "ops/linear/widen_reference.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

namespace headrace {
namespace {

Tensor bits_of(const Tensor& bytes, int first, int count) {
  return bytes.bitwise_right_shift(first).bitwise_and_((1 << count) - 1);
}

// A float has a sign, two bits of exponent with a bias of 1, and the fraction.
Tensor decode(const Tensor& codes, WeightFormat format) {
  const int fraction_bits = describe(format).fraction_bits;
  if (fraction_bits == 0) return codes.to(at::kFloat).sub_(1 << (describe(format).code_bits - 1));
  const Tensor exponent = bits_of(codes, fraction_bits, 2);
  return bits_of(codes, 0, fraction_bits)
      .to(at::kFloat)
      .div_(1 << fraction_bits)
      .add_(exponent.gt(0))
      .mul_(exponent.clamp_min(1).to(at::kFloat).sub_(1).exp2_())
      .mul_(bits_of(codes, fraction_bits + 2, 1).to(at::kFloat).mul_(-2).add_(1));
}

Tensor widen_rows(const Quantisation& form, const Tensor& bytes, const Tensor& scales) {
  const Tensor codes = at::stack({bits_of(bytes, 0, 4), bits_of(bytes, 4, 4)}, -1);
  const Tensor powers = scales.view({-1, 1});
  return decode(codes.view({-1, kGroupDepth}), form.format)
      .mul_(powers.to(at::kFloat).sub_(127).exp2_().masked_fill_(powers.eq(255), NAN))
      .view({form.rows, form.cols});
}

Tensor widen_slabs(const Quantisation& form, const Tensor& bytes) {
  const Folding fold(form.format);
  const int64_t slabs = slabs_in(form.cols);
  const Tensor lines = bytes.view({-1, slabs, 1 + fold.stored, kPanelColumns, 4});
  Tensor codes = lines.slice(2, 1);
  if (fold.folded > 0) {
    const Tensor joined = codes.narrow(2, 0, fold.folded).bitwise_right_shift(fold.bits);
    for (int64_t part = 1; part < fold.stored / fold.folded; ++part) {
      joined.add_(codes.narrow(2, part * fold.folded, fold.folded).bitwise_right_shift(fold.bits),
                  1 << (part * fold.spare_bits));
    }
    codes = at::cat({bits_of(codes, 0, fold.bits), joined}, 2);
  }
  const Tensor scales = lines.select(2, 0).transpose(1, 2).flatten().clone().view(at::kBFloat16);
  return decode(codes.permute({0, 3, 1, 2, 4}).reshape({-1, kGroupDepth}), form.format)
      .mul_(scales.unsqueeze(1))
      .view({-1, slabs * kSlabDepth})
      .narrow(0, 0, form.rows)
      .narrow(1, 0, form.cols);
}

// Bytes of [rows, n] become int16 of [rows, 2 n], in the order of the outputs or the inputs.
Tensor unpacked_nibbles(const Tensor& bytes, WeightFormat format) {
  const Tensor nibbles = bytes.new_empty({bytes.numel() / 4, 4, 2}, at::kShort);
  nibbles.select(2, 0).copy_(bytes.view({-1, 4}).bitwise_and(15));
  nibbles.select(2, 1).copy_(bytes.view({-1, 4}).bitwise_right_shift(4));
  return (packs_outputs(format) ? nibbles.view({-1, 2, 4}).transpose(1, 2) : nibbles)
      .reshape({bytes.size(0), -1});
}

Tensor widen_groups(const Quantisation& matrix, const Tensor& bytes) {
  const GroupedParts parts = parts_of(matrix);
  const Grouping& grouping = matrix.grouping;
  const auto blocks = [&](int64_t count, int64_t size) {
    return at::arange(count, bytes.options().dtype(at::kLong)).floor_divide_(size);
  };
  const Tensor codes = bytes.slice(0, 0, parts.zeros);
  const Tensor scales =
      bytes.slice(0, parts.scales).clone().view(scalar_type(grouping.scale_type)).to(at::kFloat);
  const Tensor groups = grouping.is_reordered
                            ? bytes.slice(0, parts.order, parts.scales).clone().view(at::kInt)
                            : blocks(matrix.cols, grouping.depth);
  if (!has_nibbles(matrix.format)) {
    return codes.view(at::kFloat8_e4m3fn)
        .view({matrix.rows, matrix.cols})
        .to(at::kFloat)
        .mul_(scales.view({-1, groups_in(matrix)})
                  .index_select(0, blocks(matrix.rows, grouping.rows))
                  .index_select(1, groups));
  }
  const Tensor stored = bytes.slice(0, parts.zeros, parts.order).clone();
  if (grouping.zero_offset == ZeroOffset::kWord) stored.view(at::kInt).add_(0x11111111);
  const Tensor zeros = unpacked_nibbles(stored.view({-1, matrix.rows / 2}), matrix.format)
                           .add_(grouping.zero_offset == ZeroOffset::kEach ? 1 : 0)
                           .bitwise_and_(15);
  Tensor numbers = unpacked_nibbles(codes.view({matrix.cols, -1}), matrix.format);
  if (!packs_outputs(matrix.format)) {
    numbers = numbers.view({-1, matrix.rows, 8}).transpose(1, 2).reshape({-1, matrix.rows});
  }
  return numbers.sub_(zeros.index_select(0, groups))
      .to(at::kFloat)
      .mul_(scales.view({-1, matrix.rows}).index_select(0, groups))
      .t();
}

}  // namespace

Tensor widen_by_reference(const Quantisation& form, const Tensor& bytes, const Tensor& scales) {
  if (is_grouped(form.format)) return widen_groups(form, bytes);
  if (storage_of(form.format) == Storage::kRows) return widen_rows(form, bytes, scales);
  return widen_slabs(form, bytes).contiguous();
}

}  // namespace headrace
