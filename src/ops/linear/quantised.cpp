#include "ops/linear/quantised.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "base/error.h"
#include "ops/kernel_choice.h"
#include "ops/linear/product.h"
#include "ops/optim/optimizer_state.h"

namespace headrace {
namespace {

bool holds_bytes(const Tensor& tensor, int64_t count) {
  return tensor.defined() && tensor.scalar_type() == at::kByte && tensor.is_contiguous() &&
         tensor.numel() == count;
}

bool has_valid_grouping(const Quantisation& form) {
  const Grouping& grouping = form.grouping;
  const bool nibbles = has_nibbles(form.format);
  return grouping.depth > 0 && grouping.depth % kGroupDepth == 0 && grouping.rows > 0 &&
         form.cols % 8 == 0 &&
         (!nibbles ||
          (form.rows % 8 == 0 && grouping.rows == 1 && grouping.scale_type != DType::kF32)) &&
         (!grouping.is_reordered || (nibbles && !packs_outputs(form.format)));
}

QuantisedMatrix checked_matrix(const Tensor& bytes, const Quantisation& form,
                               const Tensor& scales = {}) {
  const bool has_scales = storage_of(form.format) == Storage::kRows;
  HEADRACE_CHECK(!is_grouped(form.format) || has_valid_grouping(form),
                 "linear: a matrix of [{}, {}] in {} cannot have groups of [{}, {}]", form.rows,
                 form.cols, name_of(form.format), form.grouping.rows, form.grouping.depth);
  HEADRACE_CHECK(holds_bytes(bytes, bytes_of(form)) &&
                     (!has_scales || (form.cols % kGroupDepth == 0 &&
                                      holds_bytes(scales, form.rows * form.cols / kGroupDepth))),
                 "linear: {} {} is not a matrix of [{}, {}] in {}", bytes.toString(),
                 c10::str(bytes.sizes()), form.rows, form.cols, name_of(form.format));
  return {form, bytes.data_ptr<uint8_t>(), has_scales ? scales.data_ptr<uint8_t>() : nullptr};
}

Tensor bits_of(const Tensor& bytes, int first, int count) {
  return bytes.bitwise_right_shift(first).bitwise_and_((1 << count) - 1);
}

// A float has a sign, two bits of exponent with a bias of 1, and the fraction.
Tensor decode(const Tensor& codes, WeightFormat format) {
  const FormatDescriptor own = describe(format);
  if (own.has_levels()) {
    const Tensor levels = to_int32({own.levels, std::end(own.levels)}, codes.device());
    return levels.to(at::kFloat).take(codes.to(at::kLong));
  }
  const int fraction_bits = own.fraction_bits;
  if (fraction_bits == 0) return codes.to(at::kFloat).sub_(1 << (own.code_bits - 1));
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

// In fp32, with either stride 1.
Tensor widen_by_reference(const Quantisation& form, const Tensor& bytes, const Tensor& scales) {
  if (is_grouped(form.format)) return widen_groups(form, bytes);
  if (storage_of(form.format) == Storage::kRows) return widen_rows(form, bytes, scales);
  return widen_slabs(form, bytes).contiguous();
}

Operation operation_of(const Quantisation& form) {
  return is_grouped(form.format) ? Operation::kGrouped : Operation::kQuantised;
}

const Quantisation& form_of(const Weight& weight) {
  if (!weight.quantised) fail("linear: expected a quantised weight");
  return *weight.quantised;
}

// A CPU rounds a few outputs at a time, which stay in its cache.
bool multiply_fp16(const Tensor& x, const Affine& affine, const Tensor& out, const Tensor& addend) {
  if (!x.is_cpu()) return false;
  const Tensor& values = affine.weight.value;
  const int64_t step = std::max<int64_t>(kRoundedBytes / 2 / values.size(1), 1);
  for (int64_t first = 0; first < values.size(0); first += step) {
    const auto part = [&](const Tensor& all, int64_t dimension) {
      return all.defined() ? all.slice(dimension, first, first + step) : all;
    };
    multiply(x, part(values, 0).to(x.scalar_type()).t(), part(out, 1), part(addend, 1),
             part(affine.bias.value, 0));
  }
  return true;
}

}  // namespace

std::string name_of(WeightFormat format, DType precision) {
  return format == WeightFormat::kPlain ? name_of(precision) : name_of(format);
}

// Its reference is the plainest kernel: any codes are right that widen to nearly the same values.
void quantise(const Tensor& matrix, WeightFormat format, const Tensor& bytes) {
  HEADRACE_CHECK(matrix.dim() == 2 && matrix.is_cpu() && bytes.is_cpu() &&
                     storage_of(format) == Storage::kSlabs,
                 "quantise: cannot make {} of {} {}", name_of(format), matrix.toString(),
                 c10::str(matrix.sizes()));
  const Tensor values = matrix.scalar_type() == at::kHalf ? matrix.to(at::kFloat) : matrix;
  const Kernels* kernels = kernels_in_use();
  (kernels != nullptr ? kernels : cpu::supported_kernels().back())
      ->quantise(to_matrix(values.t()),
                 checked_matrix(bytes, {format, matrix.size(0), matrix.size(1)}));
}

Tensor widened(const Weight& weight, const Tensor& rows) {
  const Quantisation& form = form_of(weight);
  if (storage_of(form.format) == Storage::kValues) {
    return (rows.defined() ? weight.value.index_select(0, rows) : weight.value)
        .to(scalar_type(form.precision));
  }
  HEADRACE_CHECK(!rows.defined() || !is_grouped(form.format), "embed: a table cannot be in {}",
                 name_of(form.format));
  HEADRACE_CHECK(!form.grouping.is_packed, "linear: packed {} cannot be widened",
                 name_of(form.format));
  const QuantisedMatrix matrix = codes_of(weight);
  const at::ScalarType type = scalar_type(form.precision);
  const Kernels* kernels = kernels_for(operation_of(form), {weight.value, weight.scales, rows});
  if (kernels == nullptr) {
    const Tensor all = widen_by_reference(form, weight.value, weight.scales);
    return (rows.defined() ? all.index_select(0, rows) : all).to(type);
  }
  const bool turns = has_nibbles(form.format);
  const int64_t count = rows.defined() ? rows.numel() : form.rows;
  const Tensor out =
      weight.value.new_empty({turns ? form.cols : count, turns ? count : form.cols}, type);
  const Tensor indices = rows.defined() ? rows.contiguous() : rows;
  kernels->widen({matrix, to_matrix(out), data_or_null<int64_t>(indices)});
  return turns ? out.t() : out;
}

QuantisedMatrix codes_of(const Weight& weight) {
  return checked_matrix(weight.value, form_of(weight), weight.scales);
}

void pack_groups(const Weight& weight) {
  Quantisation form = form_of(weight);
  const Kernels* kernels = weight.value.is_cpu() ? kernels_in_use() : nullptr;
  if (kernels == nullptr || !is_grouped(form.format) || !form.grouping.is_packed) {
    fail("pack_groups: expected a packed weight, and a CPU's kernels");
  }
  uint8_t* packed = checked_matrix(weight.value, form).data;
  form.grouping.is_packed = false;
  const Tensor copy = weight.value.narrow(0, 0, bytes_of(form)).clone();
  kernels->pack_groups(checked_matrix(copy, form), packed);
}

bool multiply_quantised(const Tensor& x, const Affine& affine, const Tensor& out,
                        const Tensor& addend) {
  const Quantisation& form = form_of(affine.weight);
  const Tensor& bias = affine.bias.value;
  if (storage_of(form.format) == Storage::kValues) return multiply_fp16(x, affine, out, addend);
  const Kernels* kernels = kernels_for(
      operation_of(form), {x, affine.weight.value, affine.weight.scales, out, addend, bias});
  if (kernels == nullptr || x.scalar_type() != at::kBFloat16) return false;
  expect_rows("linear", "x", x, out.size(0), form.cols);
  expect_rows("linear", "the result", out, x.size(0), form.rows);
  const Matrix a = to_matrix(x);
  const bool in_words =
      (a.cols | a.row_stride) % 4 == 0 && reinterpret_cast<uintptr_t>(a.data) % 8 == 0;
  if (!x.is_cpu() && (a.rows > kGpuQuantisedRows || !in_words || form.grouping.is_reordered)) {
    return false;
  }
  kernels->multiply_quantised(
      {a, codes_of(affine.weight), to_matrix(out), to_matrix(addend), to_matrix(bias)});
  return true;
}

int64_t widening_bytes(int64_t outputs, int64_t inputs, const Method& method) {
  if (!method.widens) return 0;
  return outputs * inputs * size_of(method.precision) +
         method.reference_bytes(padded_for_panels(outputs) * slabs_in(inputs) * kSlabDepth);
}

}  // namespace headrace
