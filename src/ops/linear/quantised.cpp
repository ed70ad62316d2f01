#include "ops/linear/quantised.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "base/error.h"
#include "ops/kernel_choice.h"
#include "ops/linear/grouped.h"
#include "ops/linear/product.h"
#include "ops/optim/optimizer_state.h"

namespace headrace {
namespace {

bool holds_bytes(const Tensor& tensor, int64_t count) {
  return tensor.defined() && tensor.scalar_type() == at::kByte && tensor.is_contiguous() &&
         tensor.numel() == count;
}

QuantisedMatrix checked_matrix(const Tensor& bytes, const Quantisation& form,
                               const Tensor& scales = {}) {
  const bool has_scales = form.format == WeightFormat::kMxfp4;
  HEADRACE_CHECK(holds_bytes(bytes, quantised_bytes(form.format, form.rows, form.cols)) &&
                     (!has_scales || (form.cols % kGroupDepth == 0 &&
                                      holds_bytes(scales, bytes.numel() * 2 / kGroupDepth))),
                 "linear: {} {} is not a matrix of [{}, {}] in {}", bytes.toString(),
                 c10::str(bytes.sizes()), form.rows, form.cols, name_of(form.format));
  return {form.format, form.rows, form.cols, bytes.data_ptr<uint8_t>(),
          has_scales ? scales.data_ptr<uint8_t>() : nullptr};
}

Tensor bits_of(const Tensor& bytes, int first, int count) {
  return bytes.bitwise_right_shift(first).bitwise_and_((1 << count) - 1);
}

// A sign, two bits of exponent with a bias of 1, and the fraction.
Tensor decode_floats(const Tensor& codes, int fraction_bits) {
  const Tensor exponent = bits_of(codes, fraction_bits, 2);
  return bits_of(codes, 0, fraction_bits)
      .to(at::kFloat)
      .div_(1 << fraction_bits)
      .add_(exponent.gt(0))
      .mul_(exponent.clamp_min(1).to(at::kFloat).sub_(1).exp2_())
      .mul_(bits_of(codes, fraction_bits + 2, 1).to(at::kFloat).mul_(-2).add_(1));
}

Tensor widen_by_reference(const Weight& weight, const Quantisation& form) {
  const Tensor& bytes = weight.value;
  if (form.format == WeightFormat::kMxfp4) {
    const Tensor codes = at::stack({bits_of(bytes, 0, 4), bits_of(bytes, 4, 4)}, -1);
    const Tensor powers = weight.scales.view({-1, 1});
    return decode_floats(codes.view({-1, kGroupDepth}), 1)
        .mul_(powers.to(at::kFloat).sub_(127).exp2_().masked_fill_(powers.eq(255), NAN))
        .view({form.rows, form.cols});
  }
  const int64_t slabs = slabs_in(form.cols);
  const Tensor lines =
      bytes.view({-1, slabs, slab_bytes(form.format) / kLineBytes, kPanelColumns, 4});
  Tensor codes = lines.slice(2, 1);
  if (form.format == WeightFormat::kFp6) {
    const auto top = [&](int64_t part) { return bits_of(codes.narrow(2, 4 * part, 4), 6, 2); };
    codes = at::cat({codes, top(0).add_(top(1), 4).add_(top(2), 16)}, 2);
  }
  codes = codes.permute({0, 3, 1, 2, 4}).reshape({-1, kGroupDepth});
  const Tensor scales = lines.select(2, 0).transpose(1, 2).flatten().clone().view(at::kBFloat16);
  return (form.format == WeightFormat::kFp6 ? decode_floats(codes, 3)
                                            : codes.to(at::kFloat).sub_(128))
      .mul_(scales.unsqueeze(1))
      .view({-1, slabs * kSlabDepth})
      .narrow(0, 0, form.rows)
      .narrow(1, 0, form.cols);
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

const char* name_of(WeightFormat format) {
  constexpr std::array kNames = {"plain", "int8", "fp6",  "mxfp4", "mxfp4 scales",
                                 "fp8",   "awq",  "gptq", "fp16"};
  return kNames[static_cast<size_t>(format)];
}

std::string name_of(WeightFormat format, DType precision) {
  return format == WeightFormat::kPlain ? name_of(precision) : name_of(format);
}

// Its reference is the portable kernel: any codes are right that widen to nearly the same values.
void quantise(const Tensor& matrix, WeightFormat format, const Tensor& bytes) {
  HEADRACE_CHECK(matrix.dim() == 2 && matrix.is_cpu() && bytes.is_cpu() &&
                     (format == WeightFormat::kInt8 || format == WeightFormat::kFp6),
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
  if (form.format == WeightFormat::kFp16) {
    return (rows.defined() ? weight.value.index_select(0, rows) : weight.value)
        .to(scalar_type(form.precision));
  }
  if (is_grouped(form.format)) {
    HEADRACE_CHECK(!rows.defined(), "embed: a table cannot be in {}", name_of(form.format));
    return widened_groups(weight.value, form);
  }
  const QuantisedMatrix matrix = checked_matrix(weight.value, form, weight.scales);
  Tensor out = weight.value.new_empty({rows.defined() ? rows.numel() : form.rows, form.cols},
                                      scalar_type(form.precision));
  const Kernels* kernels = kernels_for(Operation::kQuantised, {weight.value, weight.scales, rows});
  if (kernels == nullptr) {
    const Tensor all = widen_by_reference(weight, form);
    return out.copy_(rows.defined() ? all.index_select(0, rows) : all);
  }
  const Tensor indices = rows.defined() ? rows.contiguous() : rows;
  kernels->widen({matrix, to_matrix(out), rows.defined() ? indices.data_ptr<int64_t>() : nullptr});
  return out;
}

bool multiply_quantised(const Tensor& x, const Affine& affine, const Tensor& out,
                        const Tensor& addend) {
  const Quantisation& form = form_of(affine.weight);
  const Tensor& bias = affine.bias.value;
  if (form.format == WeightFormat::kFp16) return multiply_fp16(x, affine, out, addend);
  const bool grouped = is_grouped(form.format);
  const Kernels* kernels =
      kernels_for(grouped ? Operation::kGrouped : Operation::kQuantised,
                  {x, affine.weight.value, affine.weight.scales, out, addend, bias});
  if (kernels == nullptr || x.scalar_type() != at::kBFloat16) return false;
  expect_rows("linear", "x", x, out.size(0), form.cols);
  expect_rows("linear", "the result", out, x.size(0), form.rows);
  const Matrix a = to_matrix(x);
  const bool in_words =
      (a.cols | a.row_stride) % 4 == 0 && reinterpret_cast<uintptr_t>(a.data) % 8 == 0;
  if (!x.is_cpu() && (a.rows > kGpuQuantisedRows || !in_words || form.grouping.is_reordered)) {
    return false;
  }
  const QuantisedMatrix matrix =
      grouped ? grouped_matrix(affine.weight.value, form)
              : checked_matrix(affine.weight.value, form, affine.weight.scales);
  (grouped ? kernels->multiply_groups : kernels->multiply_quantised)(
      {a, matrix, to_matrix(out), to_matrix(addend), to_matrix(bias)});
  return true;
}

int64_t widening_bytes(int64_t outputs, int64_t inputs, const Method& method) {
  if (!method.widens) return 0;
  return outputs * inputs * size_of(method.precision) +
         method.reference_bytes(padded_for_panels(outputs) * slabs_in(inputs) * kSlabDepth);
}

}  // namespace headrace
