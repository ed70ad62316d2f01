#include "ops/linear/quantised.h"

#include "base/error.h"
#include "ops/kernel_choice.h"
#include "ops/linear/product.h"
#include "ops/linear/widen_reference.h"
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
  const QuantisedMatrix matrix = checked_matrix(weight.value, form, weight.scales);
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
  kernels->multiply_quantised({a, checked_matrix(affine.weight.value, form, affine.weight.scales),
                               to_matrix(out), to_matrix(addend), to_matrix(bias)});
  return true;
}

int64_t widening_bytes(int64_t outputs, int64_t inputs, const Method& method) {
  if (!method.widens) return 0;
  return outputs * inputs * size_of(method.precision) +
         method.reference_bytes(padded_for_panels(outputs) * slabs_in(inputs) * kSlabDepth);
}

}  // namespace headrace
