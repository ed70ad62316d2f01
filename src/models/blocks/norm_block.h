#pragma once

#include <string>
#include <utility>

#include "models/core/stage.h"
#include "ops/nn/norm.h"

namespace headrace {

// A norm alone: an encoder's last, or one that follows a residual sum.
class NormBlock final : public Block {
 public:
  NormBlock(std::string name, AffineIds ids, NormForm form, int64_t width)
      : Block(std::move(name), {ids}), ids_(ids), form_(form), width_(width) {}

  bool is_row_wise() const override { return true; }
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override {
    return norm_workspace_bytes(tokens, width_) + method.reference_bytes(tokens * width_);
  }
  BlockWork work(const Rows& rows) const override {
    const Work sweep = Work::sweep(2 * rows.tokens * width_);
    return {.forward = sweep, .backward = sweep * 2};
  }

  void forward(const Operands& in, const Tensor& output) const override {
    norm(in.input, in.weights[ids_], form_, output);
  }
  void backward(const Operands& in, const Tensor& d_hidden) const override {
    norm_backward(in.input, in.weights[ids_], form_, d_hidden, d_hidden);
  }

 private:
  AffineIds ids_;
  NormForm form_;
  int64_t width_;
};

}  // namespace headrace
