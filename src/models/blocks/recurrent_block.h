#pragma once

#include "models/blocks/residual_block.h"

namespace headrace {

// Gated linear attention, as Gated DeltaNet has it. The frame's projections yield q, k and v, which
// a short convolution mixes over time; the gates of the result; and for each head how strongly it
// writes, and its step in time.
class RecurrentBlock final : public ResidualBlock {
 public:
  struct Spec {
    RecurrentShape shape;
    ParameterId taps = kNoParameter;       // [mixed width, 1, at most kTaps]
    ParameterId step_bias = kNoParameter;  // These two have a value for each head.
    ParameterId log_rate = kNoParameter;   // Of fading.
    AffineIds result_norm;                 // Of each head, with no offset.
  };

  RecurrentBlock(ResidualFrame frame, const Spec& spec);

  std::vector<Edge> edges() const override;
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  int64_t forward_workspace_bytes(int64_t tokens, const Method& method) const override;
  std::optional<RecurrentShape> state_shape() const override { return spec_.shape; }
  BlockWork work(const Rows& rows) const override;
  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& in, const Tensor& d_hidden) const override;

 private:
  struct Parts;
  struct Prepared;

  Parts split(const Tensor& projected) const;
  DeltaInputs split_mixed(const Tensor& mixed) const;
  Prepared prepare(const Weights& weights, const Context& context, const Parts& parts) const;
  void scans_backward(const Weights& weights, const Context& context, const Parts& parts,
                      const Tensor& d_recalled, const Parts& d_parts) const;

  Spec spec_;
};

}  // namespace headrace
