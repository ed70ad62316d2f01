#pragma once

#include "ops/linear/weight.h"
#include "ops/operation.h"

// Single matrix products, of which ops/linear/linear.h makes projections. They ignore adaptations.
// Results and addends may be fp32 whatever the operands' type, and an addend may be the result
// itself.
namespace headrace {

// out = a b + addend + bias
void multiply(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend = {},
              const Tensor& bias = {});

// out = x W^T + bias + addend
void project(const Tensor& x, const Affine& affine, const Tensor& out, const Tensor& addend = {});

// A projection of some rows of an input, into `width` columns of the same rows of a result.
struct ProductPart {
  Affine affine;
  int64_t column = 0;
  int64_t width = 0;
  Reach rows;
};

// Those that a CPU's threads take as one job. The tensors must last until it has run.
class JoinedProducts {
 public:
  JoinedProducts(const Tensor& x, const Tensor& out);

  // Returns false for one that must be multiplied alone.
  bool add(const ProductPart& part);
  void run() const;

 private:
  const Kernels* kernels_;
  Matrix x_;
  Matrix out_;
  std::vector<GemmArgs> plain_;
  std::vector<QuantisedProductArgs> quantised_;
};

// The two that follow round once, so that small terms are not lost beside large ones.

// The same with an fp32 addend that it may overwrite.
void project_onto(const Tensor& x, const Affine& affine, const Tensor& out, const Tensor& sum);

// out = x W^T + bias + (narrow U^T + addend), where `narrow` has few columns.
void project_both(const Tensor& x, const Affine& affine, const Tensor& narrow, const Weight& up,
                  const Tensor& out, const Tensor& addend);

// [out, in]. Of a weight in panels or a quantised one, it is a copy.
Tensor matrix_of(const Weight& weight);

// The temporaries of a product that sums `depth` terms into bf16 [rows, cols].
int64_t product_workspace_bytes(int64_t rows, int64_t cols, int64_t depth, const Method& method);

}  // namespace headrace
