#include "ops/linear/product.h"

#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <c10/util/ScopeExit.h>

#include "base/error.h"
#include "ops/kernel_choice.h"
#include "ops/linear/panels.h"
#include "ops/linear/quantised.h"

namespace headrace {
namespace {

// cuBLAS sums in fp32, and adds the result to what is there. ATen hands it strided and transposed
// operands as they lie.
void multiply_on_gpu(const Tensor& a, const Tensor& b, Tensor out, const Tensor& addend,
                     const Tensor& bias) {
  const at::NoTF32Guard exact;
  // By default the parts of a long sum may be added in bf16.
  using Reduction = at::CuBLASReductionOption;
  const auto restore = c10::make_scope_exit([was = at::globalContext().allowBF16ReductionCuBLAS()] {
    at::globalContext().setAllowBF16ReductionCuBLAS(
        was == Reduction::AllowReducedPrecisionWithSplitK,
        was != Reduction::DisallowReducedPrecisionDisallowSplitK);
  });
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  if (addend.defined() && !addend.is_set_to(out)) out.copy_(addend);
  if (bias.defined()) addend.defined() ? out.add_(bias) : out.copy_(bias);
  const bool widens = out.dtype() != a.dtype();
  if (!addend.defined() && !bias.defined()) {
    widens ? at::mm_out(out, a, b, at::kFloat) : at::mm_out(out, a, b);
  } else if (out.size(0) == 1) {
    // addmm takes one row for a bias, and has cuBLASLt read it in the operands' type.
    out.add_(widens ? at::mm(a, b, at::kFloat) : a.mm(b));
  } else {
    widens ? at::addmm_out(out, out, a, b, at::kFloat) : out.addmm_(a, b);
  }
}

void check_result(const Tensor& a, int64_t cols, const Tensor& out, const Tensor& addend,
                  const Tensor& bias) {
  expect_rows("linear", "the result", out, a.size(0), cols);
  expect_rows("linear", "the addend", addend, a.size(0), cols);
  HEADRACE_CHECK(!bias.defined() || (bias.numel() == cols && bias.is_contiguous()),
                 "linear: expected a bias of {} values, got {}", cols, c10::str(bias.sizes()));
}

void run_kernel(const Kernels& kernels, GemmArgs args, const Tensor& out) {
  const bool direct =
      out.scalar_type() == at::kFloat || args.a.cols <= kMaxSinglePassDepth || !out.is_cpu();
  const Tensor partial = direct ? out : new_rows(out, out.size(1), DType::kF32);
  args.partial = to_matrix(partial);
  kernels.gemm(args);
}

// W^T for the kernels, to be multiplied with `x` into `cols` columns.
Matrix right_operand(const Tensor& x, const Weight& weight, int64_t cols) {
  const Matrix b = weight.in_panels ? Matrix{weight.value.data_ptr(), to_matrix(x).dtype,
                                             (*weight.in_panels)[1], weight.rows()}
                                    : to_matrix(matrix_of(weight).t());
  expect_rows("linear", "x", x, x.size(0), b.rows, weight.value.scalar_type());
  HEADRACE_CHECK(b.cols == cols, "linear: expected a weight of {} rows, got {}", cols, b.cols);
  return b;
}

GemmArgs projection_args(const Tensor& x, const Affine& affine, const Tensor& out,
                         const Tensor& addend) {
  check_result(x, out.size(1), out, addend, affine.bias.value);
  return {.a = to_matrix(x),
          .b = right_operand(x, affine.weight, out.size(1)),
          .out = to_matrix(out),
          .addend = to_matrix(addend),
          .bias = to_matrix(affine.bias.value),
          .b_in_panels = affine.weight.in_panels.has_value()};
}

}  // namespace

void multiply(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend,
              const Tensor& bias) {
  const auto has_unit_stride = [](const Tensor& t) {
    return t.dim() == 2 && (t.stride(0) == 1 || t.stride(1) == 1);
  };
  HEADRACE_CHECK(has_unit_stride(a) && has_unit_stride(b) && a.size(1) == b.size(0) &&
                     a.dtype() == b.dtype() && a.numel() > 0 && b.numel() > 0,
                 "linear: cannot multiply {} {} by {} {}", a.toString(), c10::str(a.sizes()),
                 b.toString(), c10::str(b.sizes()));
  check_result(a, b.size(1), out, addend, bias);

  const bool few = a.size(0) <= kGpuFewRows && a.stride(1) == 1 && b.stride(0) == 1;
  const Kernels* kernels =
      a.is_cpu() || few ? kernels_for(Operation::kFewRows, {a, b, out, addend, bias}) : nullptr;
  if (kernels != nullptr) {
    run_kernel(*kernels,
               {to_matrix(a), to_matrix(b), to_matrix(out), to_matrix(addend), to_matrix(bias)},
               out);
    return;
  }
  if (kernels_for(Operation::kLinear, {a, b, out, addend, bias}) != nullptr) {
    multiply_on_gpu(a, b, out, addend, bias);
    return;
  }
  const Tensor sum = a.to(at::kFloat).mm(b.to(at::kFloat));
  if (bias.defined()) sum.add_(bias);
  if (addend.defined()) sum.add_(addend);
  out.copy_(sum);
}

Tensor matrix_of(const Weight& weight) {
  if (weight.quantised) return widened(weight);
  if (!weight.in_panels) return weight.transposed ? weight.value.t() : weight.value;
  return read_panels(weight.value).narrow(0, 0, weight.rows()).narrow(1, 0, (*weight.in_panels)[1]);
}

void project(const Tensor& x, const Affine& affine, const Tensor& out, const Tensor& addend) {
  const auto& [weight, bias] = affine;
  if (weight.quantised) {
    check_result(x, weight.rows(), out, addend, bias.value);
    if (multiply_quantised(x, affine, out, addend)) return;
  }
  const Kernels* kernels =
      weight.in_panels && x.is_cpu()
          ? kernels_for(Operation::kFewRows, {x, weight.value, out, addend, bias.value})
          : nullptr;
  if (kernels == nullptr || !weight.in_panels) {
    multiply(x, matrix_of(weight).t(), out, addend, bias.value);
    return;
  }
  run_kernel(*kernels, projection_args(x, affine, out, addend), out);
}

JoinedProducts::JoinedProducts(const Tensor& x, const Tensor& out)
    : kernels_(x.is_cpu() ? kernels_for(Operation::kFewRows, {x, out}) : nullptr),
      x_(to_matrix(x)),
      out_(to_matrix(out)) {
  expect_rows("linear", "the result", out, x.size(0), out.size(1));
}

bool JoinedProducts::add(const ProductPart& part) {
  const auto& [weight, bias] = part.affine;
  const int64_t rows = std::min(part.rows.end, x_.rows) - part.rows.begin;
  const bool has_kernel =
      weight.quantised
          ? storage_of(weight.quantised->format) != Storage::kValues && x_.dtype == DType::kBF16
          : weight.in_panels && rows <= kFewRows;
  if (kernels_ == nullptr || !has_kernel || x_.col_stride != 1) return false;
  const int64_t inputs = weight.quantised ? weight.quantised->cols : weight.in_panels.value()[1];
  HEADRACE_CHECK(inputs == x_.cols && weight.rows() == part.width && rows > 0 &&
                     part.column + part.width <= out_.cols && weight.value.is_cpu() &&
                     (weight.quantised || weight.value.scalar_type() == scalar_type(x_.dtype)) &&
                     (!bias.value.defined() || bias.value.numel() == part.width),
                 "linear: cannot multiply {} rows of {} by [{}, {}] into {} columns", rows, x_.cols,
                 weight.rows(), inputs, part.width);
  const auto corner = [&](Matrix all, int64_t column, int64_t cols) {
    all.data = static_cast<char*>(all.data) +
               (part.rows.begin * all.row_stride + column) * size_of(all.dtype);
    all.rows = rows;
    all.cols = cols;
    return all;
  };
  const Matrix a = corner(x_, 0, inputs);
  const Matrix out = corner(out_, part.column, part.width);
  if (weight.quantised) {
    quantised_.push_back({a, codes_of(weight), out, {}, to_matrix(bias.value)});
  } else {
    const Matrix b{weight.value.data_ptr(), a.dtype, inputs, part.width};
    plain_.push_back(
        {.a = a, .b = b, .out = out, .bias = to_matrix(bias.value), .b_in_panels = true});
  }
  return true;
}

void JoinedProducts::run() const {
  if (!plain_.empty() || !quantised_.empty()) kernels_->multiply_together(plain_, quantised_);
}

// A GPU's product would round the addend to the result's type first.
void project_onto(const Tensor& x, const Affine& affine, const Tensor& out, const Tensor& sum) {
  project(x, affine, out.is_cpu() ? out : sum, sum);
  if (!out.is_cpu()) out.copy_(sum);
}

void project_both(const Tensor& x, const Affine& affine, const Tensor& narrow, const Weight& up,
                  const Tensor& out, const Tensor& addend) {
  const bool fuses = x.is_cpu() && x.size(0) > kFewRows && narrow.size(1) <= kMaxSinglePassDepth &&
                     !affine.weight.quantised;
  const Kernels* kernels =
      fuses ? kernels_for(Operation::kLinear, {x, affine.weight.value, affine.bias.value, narrow,
                                               up.value, out, addend})
            : nullptr;
  if (kernels == nullptr) {
    const Tensor sum = new_rows(x, out.size(1), DType::kF32);
    project(narrow, {up}, sum, addend);
    project_onto(x, affine, out, sum);
    return;
  }
  expect_rows("linear", "the narrow input", narrow, x.size(0), narrow.size(1), x.scalar_type());
  GemmArgs args = projection_args(x, affine, out, addend);
  args.extra_a = to_matrix(narrow);
  args.extra_b = right_operand(narrow, up, out.size(1));
  args.extra_b_in_panels = up.in_panels.has_value();
  run_kernel(*kernels, args, out);
}

int64_t product_workspace_bytes(int64_t rows, int64_t cols, int64_t depth, const Method& method) {
  const int64_t weight = widening_bytes(cols, depth, method);
  if (method.references) return weight + (rows * cols + (rows + cols) * depth) * 4;
  return weight + (depth > kMaxSinglePassDepth && !method.on_gpu ? rows * cols * 4 : 0);
}

}  // namespace headrace
