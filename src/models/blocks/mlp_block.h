#pragma once

#include "models/blocks/residual_block.h"
#include "ops/nn/activation.h"

namespace headrace {

class MlpBlock final : public ResidualBlock {
 public:
  MlpBlock(ResidualFrame frame, Activation activation)
      : ResidualBlock(std::move(frame)), activation_(activation) {}

  std::vector<Edge> edges() const override {
    return frame().with_branch({{"projected", projected_width()}});
  }
  bool is_row_wise() const override { return true; }
  std::vector<ParameterId> delicate(bool is_early_or_last) const override {
    return is_early_or_last ? std::vector{frame().out.weight} : std::vector<ParameterId>();
  }
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  int64_t forward_workspace_bytes(int64_t tokens, const Method& method) const override;
  BlockWork work(const Rows& rows) const override;
  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& in, const Tensor& d_hidden) const override;

 private:
  int64_t inner_width() const { return projected_width() / inputs_per_output(activation_); }

  Activation activation_;
};

}  // namespace headrace
