#include "ops/linear/grouped.h"

#include <ATen/ops/arange.h>

#include "base/error.h"
#include "ops/kernel_choice.h"
#include "ops/linear/quantised.h"

namespace headrace {
namespace {

// Bytes of [rows, n] become int16 of [rows, 2 n], in the order of the outputs or the inputs.
Tensor unpacked_nibbles(const Tensor& bytes, WeightFormat format) {
  const Tensor nibbles = bytes.new_empty({bytes.numel() / 4, 4, 2}, at::kShort);
  nibbles.select(2, 0).copy_(bytes.view({-1, 4}).bitwise_and(15));
  nibbles.select(2, 1).copy_(bytes.view({-1, 4}).bitwise_right_shift(4));
  return (format == WeightFormat::kAwq ? nibbles.view({-1, 2, 4}).transpose(1, 2) : nibbles)
      .reshape({bytes.size(0), -1});
}

Tensor widen_groups_by_reference(const Tensor& bytes, const QuantisedMatrix& matrix) {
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
  if (matrix.format == WeightFormat::kFp8) {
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
  if (matrix.format == WeightFormat::kGptq) {
    numbers = numbers.view({-1, matrix.rows, 8}).transpose(1, 2).reshape({-1, matrix.rows});
  }
  return numbers.sub_(zeros.index_select(0, groups))
      .to(at::kFloat)
      .mul_(scales.view({-1, matrix.rows}).index_select(0, groups))
      .t();
}

}  // namespace

QuantisedMatrix grouped_matrix(const Tensor& bytes, const Quantisation& form) {
  const Grouping& grouping = form.grouping;
  QuantisedMatrix matrix{form.format, form.rows, form.cols, nullptr, nullptr, grouping};
  const bool suits_nibbles =
      form.rows % 8 == 0 && grouping.rows == 1 && grouping.scale_type != DType::kF32;
  HEADRACE_CHECK(
      grouping.depth > 0 && grouping.depth % kGroupDepth == 0 && grouping.rows > 0 &&
          form.cols % 8 == 0 && (suits_nibbles || form.format == WeightFormat::kFp8) &&
          (!grouping.is_reordered || form.format == WeightFormat::kGptq) &&
          bytes.scalar_type() == at::kByte && bytes.is_contiguous() &&
          bytes.numel() == (grouping.is_packed ? Packing(matrix).end : parts_of(matrix).end),
      "linear: {} {} is not a matrix of [{}, {}] in {} with groups of [{}, {}]", bytes.toString(),
      c10::str(bytes.sizes()), form.rows, form.cols, name_of(form.format), grouping.rows,
      grouping.depth);
  matrix.data = bytes.data_ptr<uint8_t>();
  return matrix;
}

Tensor widened_groups(const Tensor& bytes, const Quantisation& form) {
  HEADRACE_CHECK(!form.grouping.is_packed, "linear: packed {} cannot be widened",
                 name_of(form.format));
  const QuantisedMatrix matrix = grouped_matrix(bytes, form);
  const at::ScalarType type = scalar_type(form.precision);
  const Kernels* kernels = kernels_for(Operation::kGrouped, {bytes});
  if (kernels == nullptr) return widen_groups_by_reference(bytes, matrix).to(type);
  const bool turns = has_nibbles(form.format);
  const Tensor out =
      bytes.new_empty({turns ? form.cols : form.rows, turns ? form.rows : form.cols}, type);
  kernels->widen_groups(matrix, to_matrix(out));
  return turns ? out.t() : out;
}

void pack_groups(const Weight& weight) {
  const Kernels* kernels = weight.value.is_cpu() ? kernels_in_use() : nullptr;
  if (kernels == nullptr || !weight.quantised || !weight.quantised->grouping.is_packed) {
    fail("pack_groups: expected a packed weight, and a CPU's kernels");
  }
  Quantisation form = *weight.quantised;
  const QuantisedMatrix packed = grouped_matrix(weight.value, form);
  form.grouping.is_packed = false;
  const Tensor copy = weight.value.narrow(0, 0, parts_of(packed).end).clone();
  kernels->pack_groups(grouped_matrix(copy, form), packed.data);
}

}  // namespace headrace
