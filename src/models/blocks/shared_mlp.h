#pragma once

#include "models/blocks/residual_block.h"
#include "ops/nn/activation.h"

namespace headrace {

// An MLP that every token passes beside its experts, and through whose frame their sum joins the
// hidden vectors. It saves nothing, and its backward pass computes it again.
struct SharedMlp {
  ResidualFrame frame;
  Activation activation = Activation::kSwiGlu;
  bool is_gated = false;  // The frame's last projection is one value, whose sigmoid scales it.
  // Of its own result and of the experts' sum, before they are added. They come with a post_norm.
  AffineIds own_norm;
  AffineIds experts_norm;

  std::vector<AffineIds> parameters() const;
  // Whether backward() needs the experts' sum.
  bool needs_sum() const { return frame.has_post_norm(); }
  int64_t workspace_bytes(int64_t tokens, const Method& method, bool backward) const;
  BlockWork work(const Rows& rows) const;

  // It may overwrite the fp32 `sum`, and `output` may be the input.
  void forward(const Weights& weights, const Tensor& input, const Tensor& sum,
               const Tensor& output) const;
  // Fills `d_sum`, and leaves in `d_hidden` all that does not flow through the experts.
  void backward(const Weights& weights, const Tensor& input, const Tensor& sum,
                const Tensor& d_hidden, const Tensor& d_sum) const;

 private:
  int64_t ungated_width() const { return frame.projected_width() - (is_gated ? 1 : 0); }
  int64_t inner_width() const { return ungated_width() / inputs_per_output(activation); }
  Tensor project(const Weights& weights, const Tensor& input) const;
  Gated gating(const Tensor& projected) const;
  Tensor inner_of(const Tensor& projected) const;
  // The result of `out`, and what the frame's post_norm takes.
  std::pair<Tensor, Tensor> branch_of(const Weights& weights, const Tensor& projected,
                                      const Tensor& sum) const;
};

}  // namespace headrace
