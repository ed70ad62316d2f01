#pragma once

#include "ops/linear/product.h"

// A projection, with whatever adapts its weight W. Results may be fp32 whatever the operands' type,
// and an addend may be the result itself.
namespace headrace {

// out = x W^T + bias + addend
void linear(const Tensor& x, const Affine& affine, const Tensor& out, const Tensor& addend = {});

// Each part of `out` becomes the projection of those rows of `x`. A CPU takes them as one job, with
// the bits that each would have alone.
void linear_together(const Tensor& x, std::span<const ProductPart> parts, const Tensor& out);

// Its two gradients, in either order. `d_out` must not change between them.
class LinearBackward {
 public:
  LinearBackward(Tensor d_out, Affine affine);

  // d_x = d_out W + addend
  void to_input(const Tensor& d_x, const Tensor& addend = {}) const;
  // Adds to the sinks of the weight, the bias and the adapter, where they have one.
  void to_weights(const Tensor& x) const;

 private:
  const Adaptation* adaptation() const;

  Tensor d_out_;
  Affine affine_;
  Tensor d_narrow_;  // Of what a low-rank adaptation's `down` yields.
};

// The temporaries of any of these on `rows` tokens, between `hidden` and up to `width` columns.
int64_t linear_workspace_bytes(int64_t rows, int64_t width, int64_t hidden, const Method& method);

}  // namespace headrace
